# An ensemble. Each map leads from a step's own names to the ensemble's tensors.
platform: ensemble
max_batch_size: 32
input:
  - {name: SCORES, data_type: FP32, dims: [-1]}
output:
  - {name: PROBABILITIES, data_type: FP32, dims: [-1]}
  - {name: CLASS, data_type: INT64, dims: [1]}
ensemble_scheduling:
  step:
    - model_name: softmax
      input_map: {SCORES: SCORES}
      output_map: {PROBABILITIES: PROBABILITIES}
    - model_name: best
      input_map: {VALUES: PROBABILITIES}
      output_map: {INDEX: CLASS}
