_target_: gradlight.recipes.data.TextData
path: null # a text file or a folder of them; null is Python's own help topics
encoding: null # for files that are not UTF-8, UTF-16 or UTF-32
batch_size: 32 # for each replica
length: 128
val_samples: 240
seed: ${seed}
