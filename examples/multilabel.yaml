seed_everything: 0
trainer:
  max_epochs: 4
  devices: 1
  log_every_n_steps: 10
  callbacks:
    - class_path: lightning_evalkit.EvalCallback
      init_args:
        metrics: [f1, average_precision, exact_match]
        class_names: [politics, sport, science, travel]
        tune_threshold: f1  # One threshold per label, tuned on validation and applied to the test.
        prog_bar: [f1]
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args:
        monitor: val/average_precision
        mode: max
