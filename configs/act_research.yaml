# A bare state dict with dataset_stats.pkl beside it, as ACT's own training script writes them.
env: gym_aloha/AlohaTransferCube-v0
max_steps: 400
policy:
  factory: policy.py:ACTPolicy
  statistics: dataset_stats.pkl
  inputs:
    qpos: {state: agent_pos, normalize: {mean: qpos_mean, std: qpos_std}}
    image: {camera: [top], size: 640x480}
  action:
    normalize: {mean: action_mean, std: action_std}
