"""From a name to a file: paths, and Hugging Face repos."""

#: Here the commands can read it before they import NumPy.
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
