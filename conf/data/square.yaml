_target_: gradlight.recipes.helmholtz.SquarePoints
batch_size: 128 # for each replica
seed: ${seed}
