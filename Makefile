PYTHON ?= python3
VENV ?= .venv
MESA = libegl1 libegl-mesa0 libgl1 libgl1-mesa-dri libopengl0 libglib2.0-0

.PHONY: demo test lint setup gl

demo: setup
	$(VENV)/bin/roboeval rollout --ckpt step83124 --episodes 5 --camera front

test: setup
	$(VENV)/bin/pytest -n auto -m "not slow"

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
	    "import cv2, roboeval.sim.gl as gl; gl.renderer_name()" 2>/dev/null; then \
	  if [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null; then \
	    apt-get update -qq && apt-get install -y -qq $(MESA); \
	  else \
	    echo "OpenGL is missing. Run: sudo apt-get install $(MESA)"; exit 1; \
	  fi; \
	fi
