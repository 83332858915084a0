PYTHON ?= python3
VENV ?= .venv
MESA = libegl1 libegl-mesa0 libgl1 libgl1-mesa-dri libopengl0 libglib2.0-0

# The other environments share uv's cache, so that torch is fetched once.
UV = PYENV_VERSION=3.12 $(VENV)/bin/uv --quiet

.PHONY: demo test test-extras lint setup gl

demo: setup
	$(VENV)/bin/roboeval rollout --ckpt step83124 --episodes 5 --camera front

test: setup
	$(VENV)/bin/pytest -n auto -m "not slow"

# The slow tests, LeRobot and ALOHA, gym-pusht and robosuite, and the oldest MuJoCo.
test-extras: setup .venv-openpi .venv-lerobot .venv-mujoco33 .venv-suites
	$(VENV)/bin/pytest -n auto -m slow
	$(VENV)/bin/pytest tests/policy/test_remote.py
	.venv-lerobot/bin/pytest -n auto tests/sim/test_aloha.py tests/policy/test_lerobot.py
	.venv-suites/bin/pytest -n auto tests/sim/test_real_packages.py tests/sim/test_gl.py
	.venv-mujoco33/bin/pytest -n auto -m "not slow" tests/sim tests/engine/test_episodes.py \
	    tests/engine/test_scores.py tests/engine/test_video.py tests/cli/test_rollout.py

lint: setup
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

setup: $(VENV)/.installed gl

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

# Linux draws through EGL, which needs no display.
gl: $(VENV)/.installed
	@if [ "$$(uname)" = Linux ] && ! $(VENV)/bin/python -c \
	    "import cv2, roboeval.sim.mujoco.gl as gl; gl.renderer_name()" 2>/dev/null; then \
	  if [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null; then \
	    apt-get update -qq && apt-get install -y -qq $(MESA); \
	  else \
	    echo "OpenGL is missing. Run: sudo apt-get install $(MESA)"; exit 1; \
	  fi; \
	fi

.venv-lerobot: pyproject.toml | setup
	$(UV) venv --clear --python python3.12 $@
	$(UV) pip install --python $@ --editable ".[dev,aloha,lerobot]" "lerobot[aloha]==0.7.1" \
	    "mujoco==3.8.*" "torch==2.15.*"

.venv-suites: pyproject.toml | setup
	$(UV) venv --clear --python python3.12 $@
	$(UV) pip install --python $@ --editable ".[dev]" "lerobot[diffusion,pusht]==0.7.1" h5py \
	    hf-libero==0.1.6 mujoco==3.3.0 "torch==2.15.*"

.venv-mujoco33: pyproject.toml | setup
	$(UV) venv --clear --python python3.12 $@
	$(UV) pip install --python $@ --editable ".[dev]" mujoco==3.3.7 gymnasium-robotics==1.4.2 \
	    "torch==2.15.*"

# openpi-client pins numpy below 2, so the test server has an environment to itself.
.venv-openpi: | setup
	$(UV) venv --clear --python python3.12 $@
	$(UV) pip install --python $@ openpi-client typing-extensions
