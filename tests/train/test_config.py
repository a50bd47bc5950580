"""A wrong value or an ignored file is refused before anything is built."""

import hydra
import lightning.pytorch as pl
import pytest
from omegaconf import OmegaConf

from gradlight.errors import UsageError
from gradlight.train.config import validation
from gradlight.train.program import CONF
from tests.cli.program import called, train, words
from tests.ranks import as_under_torchrun


@pytest.fixture(scope="module")
def shipped():
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        return OmegaConf.to_container(hydra.compose("train", ["paths.output_dir=run"]), resolve=True)


def typed(shipped, key, value):
    config = OmegaConf.create(shipped)
    OmegaConf.update(config, key, value, merge=False)
    validation.apply_types(config)
    return OmegaConf.select(config, key)


@pytest.mark.parametrize(
    ("key", "value", "rule"),
    [
        ("compile", "maybe", "true or false"),
        ("seed", None, "an integer of at least 0 and at most 4294967295"),
        ("checkpoint_every_n_steps", "abc", "an integer of at least 0, or null"),
        ("ranks", 3, "a section with keys of its own"),
        ("ranks.balance", 3, "a list of integers, or null"),
        ("ranks.balance", ["a"], "a list of integers, or null"),
        ("ranks.timeout", 1e30, "a number above 0 and at most 1000000000"),
        ("data.seed", -1, "an integer of at least 0 and at most 4294967295"),
        ("data.path", ["a", "b"], "text, or null"),
        ("model.width", True, "an integer of at least 1"),
        ("model.optimizer.lr", float("nan"), "a number of at least 0"),
        ("trainer.accumulate_grad_batches", 1.5, "an integer of at least 1"),
        ("trainer.log_every_n_steps", "abc", "an integer of at least 0, or null"),
        ("trainer.val_check_interval", 0, "a number above 0, or null"),
        ("callbacks.guard.max_skips", {"a": 1}, "an integer of at least 1, or null"),
    ],
    ids=str,
)
def test_every_key_gets_the_same_short_error(shipped, key, value, rule):
    with pytest.raises(UsageError) as error:
        typed(shipped, key, value)
    assert str(error.value) == f"{key} must be {rule}, but is {value!r}."


@pytest.mark.parametrize(
    ("key", "value", "meant"),
    [
        ("compile", "no", False),
        ("callbacks.monitor.graph", "off", False),
        ("callbacks.monitor.diagnose", "no", False),
        ("trainer.detect_anomaly", "no", False),
        ("trainer.max_steps", 1e4, 10_000),
        ("trainer.val_check_interval", 1.0, 1.0),
        ("trainer.val_check_interval", "00:01:00:00", "00:01:00:00"),
        ("trainer.limit_val_batches", 1, 1),
        ("ranks.balance", [2, 3], [2, 3]),
        ("data.path", 2024, "2024"),
    ],
    ids=str,
)
def test_a_value_becomes_what_was_meant(shipped, key, value, meant):
    assert repr(typed(shipped, key, value)) == repr(meant)


def test_a_users_own_target_keeps_its_own_types(shipped):
    assert typed(shipped, "data", {"_target_": "mine.Data", "seed": "random"}).seed == "random"


@pytest.mark.parametrize(
    ("group", "head"), [("experiment", ""), ("debug", ""), ("model", "# my notes\n# @package _global_\n")]
)
def test_a_file_that_would_be_ignored_is_refused(tmp_path, group, head):
    (tmp_path / group).mkdir()
    (tmp_path / group / "mine.yaml").write_text(f"{head}model:\n  heads: 1\n", "utf-8")
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        config = hydra.compose("train", [f"hydra.searchpath=[file://{tmp_path}]", f"{group}=mine"], True)
    with pytest.raises(UsageError, match=f"{group}/mine.yaml would be ignored.*`# @package _global_`"):
        validation.check_sections(config, config.hydra.runtime.choices)


@pytest.mark.slow
def test_a_key_that_nothing_reads_is_named_and_no_means_no(tmp_path):
    extra = ["+trainr.max_steps=5", "+steps=1", "trainer.max_steps=${steps}", "compile=no"]
    assert "nothing reads the config's 'trainr'.\n" in train(tmp_path, *extra)
    assert OmegaConf.load(tmp_path / "config.yaml").compile is False


def test_the_default_model_does_not_train_in_place_of_an_experiment(tmp_path, own):
    file = tmp_path / "my_conf/experiment/mine.yaml"
    file.write_text("# mine\n# @package _global_\nmodel:\n  heads: 1\n")
    assert "experiment/mine.yaml would be ignored" in train(tmp_path / "run", *own, status=1)


HEAD = "# @package _global_\n"


def write_experiment(folder, content):
    (folder / "experiment").mkdir(exist_ok=True, parents=True)
    (folder / "experiment/mine.yaml").write_bytes(content.encode() if isinstance(content, str) else content)


def with_experiment(folder, content, *overrides, status):
    write_experiment(folder, content)
    return train(folder / "run", "--config-dir", folder, "experiment=mine", *overrides, status=status)


TYPOS = [
    (HEAD + "trainer:\n\tmax_steps: 1\n", 3, "no tabs"),
    (HEAD + "seed: 1\ntaps: [head\ncompile: false\n", 3, "flow sequence"),
    (HEAD + "seed: 1\ntags: 'a\ncompile: false\n", 3, "quoted"),
    (HEAD + "trainer:\n  max_steps: 1\n   max_epochs: 1\n", 4, "indentation"),
    (HEAD + "trainer:\n    max_steps: 1\n  max_epochs: 1\n", 4, "expected"),
    (HEAD + "seed: 1\ncompile: no\nseed: 2\n", 4, "duplicate key seed"),
    (HEAD + "seed:1\n", 2, "a space after the colon"),
    (HEAD + "trainer:\n  max_steps:1\n", 3, "a space after the colon"),
    (HEAD + "trainer:\n  max_steps: ${seed\n", 3, "trainer.max_steps"),
    (HEAD + "trainer:\n  max_steps: ${sed}\n", 3, "'sed' not found"),
    (HEAD + "defaults:\n  - override /model: lmm\n", 2, "Could not find 'model/lmm'"),
    (HEAD + "trainer:\n  max_steps: many\n", 3, "must be an integer"),
    (HEAD + "trainer:\n  max_steps: 1\n  max_epoch: 1\n", 4, "max_epoch"),
    (HEAD + "model:\n  optimizer:\n    _target_: torch.optim.Adm\n", 4, "torch.optim.Adm"),
    (HEAD + "defaults:\n  - override /model: lm\n    override /data: text\n", 2, "defaults"),
    (HEAD + "model:\n  optimizer:\n    lrr: 1\n", 4, "AdamW has no option 'lrr'"),
    ("# @package\nseed: 1\n", 1, "header"),
    ((HEAD + "seed: 1\ntags: [café]\n").encode("cp1252"), 3, "UTF-8"),
]


def _refusals(rank, folder):
    outputs = []
    for number, (content, _, _) in enumerate(TYPOS):
        write_experiment(own := folder / str(number), content)
        outputs.append(called(*words(own / "run", ["--config-dir", own, "experiment=mine"], 1)))
    return outputs


@pytest.mark.slow
def test_a_typo_gets_its_file_and_line(tmp_path):
    (outputs,) = as_under_torchrun(1, _refusals, tmp_path)
    for number, ((_, line, said), (status, output)) in enumerate(zip(TYPOS, outputs, strict=True)):
        assert status == 1 and "Traceback" not in output and said in output, output
        assert f"{tmp_path}/{number}/experiment/mine.yaml, line {line}" in output, output


def test_an_override_is_not_blamed_on_a_file(tmp_path):
    output = with_experiment(tmp_path, HEAD + "seed: 1\n", "seed=-1", status=1)
    assert "seed must be" in output and "mine.yaml" not in output


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.slow
def test_a_file_with_marks_and_windows_line_ends_is_read_alike(tmp_path, encoding):
    text = f"---\n{HEAD}tags: [café]\ntrainer:\n  max_steps: 1\n".replace("\n", "\r\n")
    with_experiment(tmp_path, text.encode(encoding), status=0)
    config = OmegaConf.load(tmp_path / "run/config.yaml")
    assert (config.tags, config.trainer.max_steps) == (["café"], 1)


def test_the_trainers_defaults_are_lightnings_unless_a_recipe_or_a_users_file_has_its_own(tmp_path):
    (tmp_path / "trainer").mkdir()
    (tmp_path / "trainer/mine.yaml").write_text("defaults: [default, _self_]\nmax_steps: 7\n")
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        bare, recipe = (hydra.compose("train", words).trainer for words in (["~model"], []))
        mine = hydra.compose("train", [f"hydra.searchpath=[file://{tmp_path}]", "trainer=mine"]).trainer
    assert (recipe.max_steps, mine.max_steps, mine.val_check_interval) == (300, 7, 100)
    keys = "max_steps max_epochs log_every_n_steps val_check_interval check_val_every_n_epoch num_sanity_val_steps"
    ours, theirs = pl.Trainer(**{key: bare[key] for key in keys.split()}), pl.Trainer()
    assert [getattr(ours, key) for key in keys.split()] == [getattr(theirs, key) for key in keys.split()]


@pytest.mark.slow
def test_a_users_file_takes_a_shipped_ones_place_or_is_said_not_to(tmp_path):
    for name, text in {"debug/limit": f"{HEAD}trainer:\n  max_steps: 1\n", "trainer/default": "max_steps: 2"}.items():
        (file := tmp_path / f"{name}.yaml").parent.mkdir()
        file.write_text(text)
    output = with_experiment(
        tmp_path, f"{HEAD}defaults: [/recipe/steps, override /data: text]", "debug=limit", status=0
    )
    assert OmegaConf.load(tmp_path / "run/config.yaml").trainer.max_steps == 1 and f"in place of {file}" in output
