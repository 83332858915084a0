# A policy server that speaks openpi's protocol. Dots in an input's name nest it in the message.
env: demo-transfer
policy:
  prompt: hand the cube to the other arm
  timeout_s: 30
  inputs:
    state: {state: qpos}
    # Drawn at the size of the training data, and padded as openpi's own client does it.
    images.cam_high:
      {camera: top, size: 640x480, resize: 224x224, pad: true, interpolation: antialiased, dtype: uint8}
