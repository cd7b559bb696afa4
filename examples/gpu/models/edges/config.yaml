platform: ensemble
max_batch_size: 16
input:  [{name: IMAGE, data_type: UINT8, dims: [512, 512, 3]}]
output: [{name: SHARES, data_type: FP32, dims: [2]}]
ensemble_scheduling:
  step:
    - model_name: preprocess
      input_map: {IMAGE: IMAGE}
      output_map: {GREY: grey}
    - model_name: sobel
      input_map: {grey: grey}
      output_map: {shares: SHARES}
