"""The Ray Serve application that was released. It is only built here: Ray never starts."""

import pytest
from released import ENGINE_OPTIONS, assert_takes

serve = pytest.importorskip("ray.serve")

ARGUMENTS = {
    "replicas": 3,
    "api_key": "key",
    "served_model_name": "m",
    "allow_origin": ["*"],
    "max_queue": 8,
    "drain_seconds": 5,
    "profile_dir": "traces",
}


@pytest.fixture
def build():
    from radixlm_srt.replicas.app import build

    return build


def deployments(application):
    """By name. Ray has no public way to look into an application that is not running."""
    deployment = application._bound_deployment
    found = {deployment.name: deployment}
    for argument in (*deployment.init_args, *deployment.init_kwargs.values()):
        if isinstance(argument, serve.Application):
            found |= deployments(argument)
    return found


def test_build_takes_every_argument(build, tmp_path):
    assert_takes(build, lambda arguments: ...)
    found = deployments(build({"model": str(tmp_path)} | ENGINE_OPTIONS | ARGUMENTS))
    assert found["Engine"].num_replicas == 3


def test_the_deployments_names_and_default_sizes(build, tmp_path):
    # Without a device, build would ask a cluster whether it has a GPU.
    found = deployments(build({"model": str(tmp_path), "device": "cpu"}))
    assert found["Engine"].num_replicas == 1
    assert found["Front"].num_replicas == 1


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("device", ["cpu", "cuda"]),
        ("dtype", ["auto", "bfloat16", "float16", "float32"]),
        ("kv_dtype", ["auto", "fp8"]),
        ("speculate", [0, 64]),
    ],
)
def test_an_option_keeps_its_values(build, tmp_path, name, values):
    for value in values:
        assert build({"model": str(tmp_path), "device": "cpu", name: value})
