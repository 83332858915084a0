"""What every MuJoCo environment needs: a pristine model, snapshots and a divergence check."""

from __future__ import annotations

import copy
import hashlib
import zlib
from typing import Any

import mujoco
import numpy as np

from roboeval.errors import DivergedError
from roboeval.sim.cameras import Cameras
from roboeval.sim.env import Env, Replayable, Snapshot

_VISUAL_FIELDS = (
    *("body_pos", "body_quat", "jnt_pos", "jnt_axis"),
    *("geom_pos", "geom_quat", "geom_size", "geom_rgba", "geom_matid", "geom_group"),
    *("geom_type", "geom_dataid", "geom_sameframe"),
    *("site_pos", "site_quat", "site_size", "site_rgba", "site_matid", "site_group"),
    *("site_sameframe", "tendon_rgba", "tendon_width"),
    *("mat_rgba", "mat_texid", "mat_texrepeat", "mat_emission", "mat_specular", "mat_shininess"),
    *("cam_pos", "cam_quat", "cam_fovy"),
    *("light_pos", "light_dir", "light_active", "light_diffuse", "light_ambient", "light_specular"),
)
_UNSTABLE = (
    mujoco.mjtWarning.mjWARN_BADQPOS,
    mujoco.mjtWarning.mjWARN_BADQVEL,
    mujoco.mjtWarning.mjWARN_BADQACC,
    mujoco.mjtWarning.mjWARN_BADCTRL,
)


class Simulation:
    """A model and its data, with the model as it was at first kept aside."""

    def __init__(self, model: mujoco.MjModel, data: mujoco.MjData) -> None:
        self.model, self.data = model, data
        self.cameras = Cameras(model, data)
        self._pristine = copy.copy(model)
        self._arrays = _array_pairs(model, self._pristine)
        self._moving = {"qpos": data.qpos}
        if model.nmocap:
            self._moving |= {"mocap_pos": data.mocap_pos, "mocap_quat": data.mocap_quat}
        self._visual = {
            name: field for name in _VISUAL_FIELDS if (field := getattr(model, name)).size
        }
        self._visual_bytes = [field.data for field in self._visual.values()]
        self._pristine_look = self._look = b"".join(self._visual_bytes)
        self._edits: dict[str, np.ndarray] = {}
        self._warning_counts = data.warning.number
        self.assets_checksum = 0

    def model_hash(self) -> str:
        compiled = np.zeros(mujoco.mj_sizeModel(self._pristine), np.uint8)
        mujoco.mj_saveModel(self._pristine, None, compiled)
        return hashlib.sha256(compiled.data).hexdigest()

    def restore_pristine_model(self) -> None:
        """Undo every edit, in place, so that views which a task keeps stay valid."""
        for live, pristine in self._arrays:
            live[...] = pristine
        _copy_struct(self.model.opt, self._pristine.opt)
        _copy_struct(self.model.stat, self._pristine.stat)
        _copy_struct(self.model.vis.headlight, self._pristine.vis.headlight)
        self._look, self._edits = self._pristine_look, {}

    def refresh_assets(self) -> None:
        """OpenGL keeps a copy of textures, meshes and terrain, which a reset may have redrawn."""
        checksum = 0
        for asset in (self.model.tex_data, self.model.mesh_vert, self.model.hfield_data):
            checksum = zlib.crc32(asset, checksum)
        if checksum != self.assets_checksum:
            self.assets_checksum = checksum
            self.cameras.close()

    def check_stable(self) -> None:
        check_stable(self._warning_counts)

    def snapshot(self) -> Snapshot:
        """Positions, and each visual model field that has been edited in this episode."""
        look = b"".join(self._visual_bytes)  # One comparison, where nothing has changed.
        if look != self._look:
            self._look = look
            self._record_edits()
        snapshot = self._edits.copy()
        for name, value in self._moving.items():
            snapshot[name] = value.copy()
        return snapshot

    def _record_edits(self) -> None:
        for name, field in self._visual.items():
            key = f"model.{name}"
            if not np.array_equal(field, self._edits.get(key, getattr(self._pristine, name))):
                self._edits[key] = field.copy()

    def restore(self, snapshot: Snapshot) -> None:
        for name, value in self._moving.items():
            value[...] = snapshot[name]
        for name, field in self._visual.items():
            field[...] = snapshot.get(f"model.{name}", getattr(self._pristine, name))
        mujoco.mj_fwdPosition(self.model, self.data)


def check_stable(warning_counts: np.ndarray) -> None:
    """MuJoCo answers an unstable state by resetting itself, which could pass for progress."""
    if any(warning_counts.tolist()):
        for warning in _UNSTABLE:
            if warning_counts[warning.value]:
                raise DivergedError(f"The physics diverged ({warning.name}).")


def unwatched_data(env: Env) -> list[mujoco.MjData]:
    """The MuJoCo data of an environment that steps it without a Simulation."""
    owner = getattr(env, "unwrapped", env)
    attributes = () if simulation_of(env) else getattr(owner, "__dict__", {}).values()
    return [value for value in attributes if isinstance(value, mujoco.MjData)]


def simulation_of(env: Env) -> Simulation | None:
    simulation = getattr(env, "simulation", None)
    return simulation if isinstance(simulation, Simulation) else None


def start_hash(env: Env) -> str:
    """Identifies the state of an environment that has just been reset."""
    arrays = list(env.read(sorted(env.spec.state)).values())
    if simulation := simulation_of(env):
        arrays += [simulation.data.qvel, np.array(simulation.assets_checksum)]
    if isinstance(env, Replayable):
        arrays += [value for _, value in sorted(env.snapshot().items())]
    content = b"".join(np.asarray(array).tobytes() for array in arrays)
    return hashlib.sha256(content).hexdigest()[:16]


def _public_fields(struct: Any) -> list[str]:
    return [name for name, kind in vars(type(struct)).items() if type(kind) is property]


def _array_pairs(live: Any, pristine: Any) -> list[tuple[np.ndarray, np.ndarray]]:
    fields = ((getattr(live, name), getattr(pristine, name)) for name in _public_fields(live))
    return [
        (mine, original)
        for mine, original in fields
        if isinstance(mine, np.ndarray) and mine.size and mine.flags.writeable
    ]


def _copy_struct(target: Any, source: Any) -> None:
    for name in _public_fields(source):
        setattr(target, name, getattr(source, name))
