# What Triton has no field for. Sentences of unequal length share a batch, and the mask's zeros
# keep the model from seeing the padding.
batchline:
  pad: {input_ids: 0, attention_mask: 0, token_type_ids: 0}
  trim: {last_hidden_state: input_ids}
