# Static int8 for ARM64 from 100 Alpaca instructions, on a model that plain min/max turns to word salad.
# NOT RUN on these weights: the same job is tested on a tiny Gemma with planted outlier channels.
#
# The model is gated: accept its terms on the Hub and set HF_TOKEN.
# Put alpaca_data.json, from github.com/tatsu-lab/stanford_alpaca, beside this file.
model: google/gemma-2b # or the folder of an ONNX export, such as optimum's legacy one at opset 14
target: arm64
calibration:
  data: alpaca_data.json
  column: instruction
  samples: 100
