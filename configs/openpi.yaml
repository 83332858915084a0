# A policy server that speaks openpi's protocol. Dots in an input's name nest it in the message.
env: demo-transfer
policy:
  prompt: hand the cube to the other arm
  timeout_s: 30
  inputs:
    state: {state: qpos}
    images.cam_high: {camera: top, size: 224x224, dtype: uint8}
