platform: ensemble
max_batch_size: 16
input:
  - {name: IMAGE, data_type: BYTES, dims: [1]}
output:
  - {name: LABELS, data_type: BYTES, dims: [5]}
  - {name: PROBABILITIES, data_type: FP32, dims: [5]}
ensemble_scheduling:
  step:
    - model_name: preprocess
      input_map: {IMAGE: IMAGE}
      output_map: {PIXELS: pixels}
    - model_name: resnet
      input_map: {PIXELS: pixels}
      output_map: {LOGITS: logits}
    - model_name: label
      input_map: {LOGITS: logits}
      output_map: {LABELS: LABELS, PROBABILITIES: PROBABILITIES}
