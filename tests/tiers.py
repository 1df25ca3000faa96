"""Which tests run when. A pattern matches the start of a test's ID, and `*` stands for any text."""

# These run only with `--all`. Each is a further variant of something that the default run tests.
SLOW = [
    "notebooks/finetune_",
    "tests/display/test_jupyterlab.py::test_the_first_cell_is_folded",
    "tests/keras/test_backends.py::test_a_killed_run_ends_bit_for_bit_as_a_whole_one[tensorflow]",
    *(
        f"tests/keras/test_backends.py::test_case[tensorflow-{cases}"
        for cases in ("arrays", "augmentation", "profile", "routes", "start.*doctor", "tensorflow.replicas")
    ),
    "tests/lifecycle/test_matrix.py::*refuses *, unfinished]",
    "tests/lifecycle/test_matrix.py::*starts anew for *, unfinished]",
    "tests/lifecycle/test_matrix.py::*ignores *, path]",
    "tests/notebook/test_own_images.py::*_keras_tpu]",
    "tests/pytorch/pretrained/test_real_models.py",
    "tests/pytorch/xla/test_replay.py::test_replay[1-",
    "tests/test_package.py::test_a_git_url_is_installed",
]

# `--quick` runs only these files. They start few processes, and train only tiny models.
QUICK = [
    *(f"tests/data/{name}" for name in ("images/", "tables/", "test_load.py")),
    *(f"tests/display/test_{name}.py" for name in ("pictures", "settings")),
    *(f"tests/keras/test_{name}.py" for name in ("private", "start")),
    "tests/keras/tensorflow/test_probe.py",
    *(f"tests/notebook/test_{name}.py" for name in ("environment", "files")),
    "tests/rehearsal/",
    *(f"tests/port/test_{name}.py" for name in ("fast_path", "gpu_rules", "pasted", "tpu_rules")),
    *(f"tests/pytorch/test_{name}.py" for name in ("accelerator", "devices", "prediction")),
    "tests/pytorch/batching/",
    "tests/released/",
    *(f"tests/runtime/test_{name}.py" for name in ("choice", "detection", "doctor", "hints", "plans")),
    *(f"tests/trainer/test_{name}.py" for name in ("evaluator", "extensions", "snapshots", "trainer")),
    *(f"tests/trainer/test_{name}.py" for name in ("checkpoints", "triggers", "updater")),
    "tests/test_tiers.py",
]

# The workers take these files first, so that no long file is left for one worker at the end.
LONGEST_FIRST = [
    "tests/keras/test_backends.py",
    "tests/test_docs.py",
    "tests/notebook/test_bundle.py",
    "tests/pytorch/resuming/test_processes.py",
    "tests/lifecycle/",
    "tests/routes/",
    "tests/pytorch/pretrained/",
    "notebooks/",
    "tests/pytorch/xla/",
    "tests/trainer/test_processes.py",
    "tests/port/",
    "tests/test_package.py",
    "tests/notebook/",
    "tests/pytorch/launching/",
    "tests/display/test_jupyterlab.py",
    "tests/test_reference.py",
]
