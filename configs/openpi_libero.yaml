# openpi's LIBERO server, fed as openpi's own example feeds it:
#   roboeval rollout --ckpt ws://localhost:8000 --config configs/openpi_libero.yaml --episodes 50
suite: libero_spatial
protocol: openpi
action_steps: 5
policy:
  inputs:
    observation/image: &frame
      camera: agentview
      size: 256x256
      flip: horizontal  # Its training frames are mirror images of upright ones.
      resize: 224x224
      pad: true
      interpolation: antialiased
      dtype: uint8
      layout: hwc
    observation/wrist_image: {<<: *frame, camera: robot0_eye_in_hand}
    observation/state:
      state: [robot0_eef_pos, robot0_eef_axis_angle, robot0_gripper_qpos]
      dtype: float64
