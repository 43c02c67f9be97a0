# Hyperparameters for RL Baselines3 Zoo (pip install "rl_zoo3>=2.9"):
#
#   python -m rl_zoo3.train --algo ppo --env prgym/CheckoutRandom-v0 --gym-packages prgym --conf-file agents/zoo/ppo.yml --eval-freq -1
#   prgym run --scenario random --agent logs/ppo/prgym-CheckoutRandom-v0_1/prgym-CheckoutRandom-v0.zip --visitors-per-step 25
#
# It takes about a minute. The Zoo's own evaluations would take longer than the training, so they are off.
prgym/CheckoutRandom-v0:
  policy: prgym.sb3.ArmPolicy
  env_kwargs:
    visitors_per_step: 25
  env_wrapper:
    - prgym.wrappers.NegativeRegret:
        scale: 0.05
  n_envs: 32
  n_timesteps: !!float 2e6
  n_steps: 400
  batch_size: 1600
  n_epochs: 3
  gamma: 1.0
  gae_lambda: 0.85
  learning_rate: lin_3e-3
