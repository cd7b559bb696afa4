# It streams because its step gpt2 does.
platform: ensemble
max_batch_size: 0
input:
  - {name: PROMPT, data_type: BYTES, dims: [1]}
  - {name: MAX_TOKENS, data_type: INT32, dims: [1], optional: true}
output:
  - {name: TEXT, data_type: BYTES, dims: [1]}
ensemble_scheduling:
  step:
    - model_name: tokenize
      input_map: {PROMPT: PROMPT}
      output_map: {IDS: ids}
    - model_name: gpt2
      input_map: {IDS: ids, MAX_TOKENS: MAX_TOKENS}
      output_map: {TEXT: TEXT}
