"""What the tests of export and of parity share."""

import torch
from safetensors.torch import save_file

from roboeval.user_code import load_object
from tests.support import ASSETS, COUNTER, write_yaml


def save_actor(name, env=COUNTER, **policy):
    """Write an actor of `assets/actors.py` as `p.safetensors`, and its config as `c.yaml`."""
    factory = f"{ASSETS}/actors.py:{name}"
    model = load_object(factory)(**policy.get("factory_kwargs", {}))
    if name == "mlp":
        model(torch.randn(50, 2) + 3)  # Gives batch norm statistics of its own.
    save_file(model.state_dict(), "p.safetensors")
    return write_yaml("c.yaml", env=env, policy={"factory": factory, **policy})
