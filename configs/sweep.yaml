# One model in three presets, each in a folder of its own. summary.html compares them, and names the one to ship.
#   ortq run configs/sweep.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
preset: [w8a8, w8, w4]
ship: {max_size_mb: 150, max_kl: 0.01}
