# rl-baselines3-zoo's TQC agent: three keys of a dict observation, then the time that is left.
env: FetchReach-v4
policy:
  inputs:
    obs:
      join:
        - state: [achieved_goal, desired_goal, observation]
        - {step_index: true, scale: -0.02, offset: 1}
