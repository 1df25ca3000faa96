import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kit.errors import KitError
from kit.runtime.machine import Machine
from kit.runtime.plans import after, make_plan, requirement_name
from kit.runtime.report import Report
from tests.runtime.recorded import NAMES, machine

FRAMEWORKS = ("torch", "keras", "tensorflow")
NO_XLA = {"torch_xla": None}
NO_JAX = {"jax": None, "jaxlib": None}
ASK_XLA = {"KIT_DEVICE": "xla"}


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("name", ["colab-cpu", "colab-t4", "kaggle-t4x2"])
def test_a_healthy_image_gets_one_line_and_no_change(name, framework):
    plan = make_plan(machine(name), framework)
    assert not plan
    assert str(plan) == f"{framework}: nothing to install"


@pytest.mark.parametrize(
    ("name", "framework", "variables"),
    [
        ("colab-tpu-xla", "torch", {"PJRT_DEVICE": "TPU"}),
        ("colab-tpu-torchtpu", "torch", {}),
        (
            "kaggle-v5e-8",
            "torch",
            {"PJRT_DEVICE": "TPU", "TPU_PROCESS_ADDRESSES": None, "CLOUD_TPU_TASK_ID": None},
        ),
        ("colab-tpu-xla", "keras", {"KERAS_BACKEND": "jax"}),
        ("colab-tpu-torchtpu", "keras", {"KERAS_BACKEND": "jax"}),
        ("kaggle-v5e-8", "keras", {"KERAS_BACKEND": "jax"}),
        ("colab-tpu-node", "tensorflow", {}),
    ],
)
def test_a_healthy_tpu_image_needs_variables_at_most(name, framework, variables):
    plan = make_plan(machine(name), framework)
    assert (plan.install, plan.variables, plan.notes, plan.restart) == ((), variables, (), False)
    assert not make_plan(after(machine(name), (), plan.variables), framework)


@pytest.mark.parametrize(
    ("found", "framework", "install"),
    [
        (machine("laptop"), "torch", ["torch_xla==2.9.0"]),
        (machine("laptop", {"torch": "2.8.0+cpu"}), "torch", ["torch_xla==2.8.0"]),
        (machine("laptop", {"torch_xla": "2.8.0"}), "torch", ["torch_xla==2.9.0"]),
        (machine("laptop", {"torch": "2.13.0"}), "torch", []),
        (machine("laptop", {"torch": "2.7.1"}, python="3.12.1"), "torch", []),
        (machine("laptop", env={"KIT_DEVICE": "cpu"}), "torch", []),
        (machine("laptop", shared_libpython=False), "torch", []),
        (machine("laptop", {"torch": None}), "torch", ["torch"]),
        (machine("laptop", {"torch": None}, ASK_XLA), "torch", ["torch==2.9.0", "torch_xla==2.9.0"]),
        (machine("macbook"), "torch", []),
        (machine("colab-tpu-node"), "torch", []),
        (machine("kaggle-offline"), "torch", ["torch_xla==2.8.0"]),
        (machine("colab-tpu-xla", NO_XLA), "torch", ["torch_xla==2.9.0"]),
        (machine("colab-tpu-xla", {"libtpu": None}), "torch", ["libtpu==0.0.21.1"]),
        (machine("colab-tpu-xla", {"libtpu": None}, python="3.12.1"), "torch", ["libtpu==0.0.21"]),
        (machine("kaggle-offline", {"torch": None}), "torch", ["torch==2.8.0", "torch_xla==2.8.0"]),
        (
            machine("kaggle-offline", {"torch": "2.5.1", "libtpu": None}, python="3.10.9"),
            "torch",
            ["torch_xla==2.5.1", "libtpu-nightly==0.1.dev20240916"],
        ),
        (machine("colab-tpu-torchtpu", {"torch-tpu": None}), "torch", ["torch-tpu"]),
        (machine("colab-tpu-torchtpu", {"libtpu": None}), "torch", ["libtpu==0.0.50"]),
        (machine("laptop"), "keras", ["keras>=3.12", "jax"]),
        (machine("kaggle-v5e-8", NO_JAX), "keras", ["jax==0.6.2"]),
        (machine("colab-tpu-xla", {"libtpu": None}), "keras", ["libtpu==0.0.21.1"]),
        (machine("colab-tpu-xla", {"libtpu": None, **NO_XLA}), "keras", ["jax[tpu]==0.7.2"]),
        (machine("colab-tpu-torchtpu", NO_JAX), "keras", ["jax==0.11.2"]),
        (machine("colab-tpu-torchtpu", {"libtpu": None}), "keras", ["libtpu==0.0.50"]),
        (machine("colab-t4", {"tensorflow": None, **NO_JAX}), "keras", ["jax[cuda13]"]),
        (machine("colab-t4", {"tensorflow": None, **NO_JAX}, torch_cuda="12.8"), "keras", ["jax[cuda12]"]),
        (machine("colab-tpu-xla"), "tensorflow", ["tensorflow-cpu"]),
        (machine("colab-t4", {"tensorflow": None}), "tensorflow", ["tensorflow"]),
        (machine("macbook"), "tensorflow", ["tensorflow"]),
    ],
)
def test_only_what_is_missing_is_installed(found, framework, install):
    assert list(make_plan(found, framework).install) == install


@pytest.mark.parametrize(
    ("found", "framework", "message"),
    [
        (machine("broken-torch-upgraded"), "torch", "install torch==2.8.0"),
        (machine("broken-torch-upgraded", {"torch": "2.9.0"}), "torch", "install torch==2.8.0"),
        (machine("broken-xla-over-torchtpu"), "torch", "cannot share an environment"),
        (machine("broken-jax-replaced-libtpu"), "torch", "install libtpu==0.0.17"),
        (machine("colab-tpu-torchtpu", {"torch": "2.9.0"}), "torch", "TorchTPU needs torch 2.11"),
        (machine("kaggle-offline", {"torch": "2.10.0"}), "torch", "2.1 to 2.9 only"),
        (machine("kaggle-offline", {"torch": "2.13.0"}), "torch", "would replace libtpu 0.0.17"),
        (machine("kaggle-offline", {"torch": "2.7.0"}), "torch", "Python 3.9 to 3.11 only"),
        (machine("colab-t4", env=ASK_XLA), "torch", "2.1 to 2.9 only"),
        (machine("colab-t4", {"torch-tpu": "0.2.0"}, ASK_XLA), "torch", "cannot share"),
        (machine("macbook", env=ASK_XLA), "torch", "Linux on x86-64 only"),
        (machine("colab-t4", {"tensorflow": "2.15.0"}), "keras", "TensorFlow 2.16"),
        (machine("kaggle-v5e-8", {"numpy": "2.6.0"}), "keras", "numpy<2.6"),
    ],
)
def test_impossible_combinations_are_refused(found, framework, message):
    with pytest.raises(KitError, match="nothing was changed") as refusal:
        make_plan(found, framework)
    assert message in str(refusal.value)


def test_a_problem_that_setup_does_not_fix_is_reported():
    assert "first operation fails" in str(make_plan(machine("broken-p100"), "torch"))
    assert "no TPU kernels" in str(make_plan(machine("colab-tpu-xla"), "tensorflow"))
    assert "off the TPU" in str(make_plan(machine("colab-tpu-xla", env={"PJRT_DEVICE": "CPU"}), "torch"))


def test_the_metadata_server_is_skipped_on_the_platforms_only():
    bare = {"TPU_SKIP_MDS_QUERY": None, "TPU_ACCELERATOR_TYPE": None}
    hosted, cloud_vm = machine("colab-tpu-xla", env=bare), machine("colab-tpu-xla", env=bare, colab=False)
    assert make_plan(hosted, "torch").variables["TPU_ACCELERATOR_TYPE"] == "v5litepod-1"
    assert make_plan(cloud_vm, "torch").variables == {"PJRT_DEVICE": "TPU"}


def test_keras_on_torch_is_kept_from_crashing():
    found = machine("laptop", {"keras": "3.16.0", "torch_xla": "2.9.0"}, {"KERAS_BACKEND": "torch"})
    assert make_plan(found, "keras").variables == {"KERAS_TORCH_DEVICE": "cpu"}


@pytest.mark.parametrize(
    ("name", "packages", "framework", "imported", "restart"),
    [
        ("colab-tpu-xla", NO_XLA, "torch", ("torch",), False),
        ("colab-tpu-xla", {"libtpu": None}, "torch", ("torch", "torch_xla"), True),
        ("colab-tpu-torchtpu", {"torch-tpu": None}, "torch", ("torch",), True),
        ("kaggle-v5e-8", {}, "keras", ("keras",), True),
        ("kaggle-v5e-8", {}, "torch", ("torch", "torch_xla"), False),
    ],
)
def test_restart(name, packages, framework, imported, restart):
    assert make_plan(machine(name, packages, imported=imported), framework).restart == restart


def test_an_unknown_framework():
    with pytest.raises(ValueError, match="torch, keras, tensorflow"):
        make_plan(machine("laptop"), "pytorch")


MIXTURES = {
    "torch": ["1.13.1", "2.5.1", "2.8.0+cpu", "2.9.1", "2.10.0", "2.14.1", "3", "unknown"],
    "torchvision": ["0.24.0"],
    "torch_xla": ["1.13", "2.8.0", "2.9.0", "2.10.0+git1"],
    "torch-tpu": ["0.2.0"],
    "libtpu": ["0.0.17", "0.0.21.1", "0.0.23", "0.0.55"],
    "jax": ["0.7.2"],
    "keras": ["2.15.0", "3.16.0"],
    "tensorflow": ["2.15.0", "2.20.0"],
}


@settings(derandomize=True, deadline=None, database=None, max_examples=400)
@given(
    name=st.sampled_from(NAMES),
    framework=st.sampled_from(FRAMEWORKS),
    packages=st.fixed_dictionaries(
        {}, optional={k: st.sampled_from([None, *v]) for k, v in MIXTURES.items()}
    ),
    device=st.sampled_from([None, "xla", "cpu"]),
)
def test_no_mixture_gets_a_package_replaced(name, framework, packages, device):
    found = machine(name, packages, {"KIT_DEVICE": device})
    assert all(finding.cause and finding.fix for finding in Report(found).findings)
    try:
        plan = make_plan(found, framework)
    except KitError:
        return
    names = {requirement_name(requirement) for requirement in plan.install}
    assert not {"torch_xla", "torch-tpu"} <= names | (
        found.packages.keys() if names & {"torch_xla", "torch-tpu"} else set()
    )
    assert found.tpu or "tpu" not in " ".join(plan.install)
    for package, version in found.packages.items():
        assert package == "torch_xla" or f"{package}=={version}" in plan.keep


def test_pretrained_adds_only_what_is_missing_and_keeps_the_rest():
    plan = make_plan(Machine("3.12.0", packages={"torch": "2.8.0", "transformers": "4.57.0"}), "pretrained")
    assert (plan.install, plan.keep) == (("timm", "peft"), ("torch==2.8.0", "transformers==4.57.0"))


@pytest.mark.parametrize(
    ("peft", "torchao", "upgrades"),
    [
        ("0.19.0", "0.10.0", True),
        ("0.21.3", "0.15.0", True),
        ("0.18.1", "0.10.0", False),
        ("0.22.0", "0.10.0", False),
        ("0.20.0", "0.16.0", False),
        ("0.20.0", None, False),
    ],
)
def test_a_peft_that_rejects_the_installed_torchao_is_upgraded(peft, torchao, upgrades):
    packages = {"transformers": "5.15.0", "timm": "1.0.28", "peft": peft, "torchao": torchao}
    plan = make_plan(machine("colab-t4", packages), "pretrained")
    assert plan.install == (("peft>=0.22",) if upgrades else ())
    assert (f"peft=={peft}" in plan.keep) != upgrades
    assert plan.optional == ("%pip uninstall -y torchao" in str(plan)) == upgrades
