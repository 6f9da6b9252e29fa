seed_everything: 0
trainer:
  max_epochs: 4
  log_every_n_steps: 8
  callbacks:
    - class_path: lightning_gradguard.GradGuard
      init_args:
        # Also `on_dead: straight-through`, or `on_dead: {until_epoch: 2}` for one warmup.
        on_dead:
          "trend.*": raise
          "*": {until_epoch: 2}
        on_nonfinite: safe-backward
        patience: 3
        ignore: []
        replay: true
        max_skips: 25
        every_n_steps: 1
    - class_path: lightning_gradguard.GradientMonitor
      init_args:
        max_modules: 64
