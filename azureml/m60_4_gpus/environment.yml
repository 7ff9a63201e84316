name: ner_trainer
channels:
- conda-forge
dependencies:
- python=3.11
- pip
- pip:
  - --extra-index-url https://download.pytorch.org/whl/cu126
  - torch==2.7.0+cu126
  - accelerate>=1.11,<2
  - charset-normalizer>=3.5
  - datasets>=4.0,<6
  - evaluate>=0.4.3,<0.5
  - huggingface_hub>=1.5
  - jinja2>=3.1
  - numpy>=1.23.5
  - openpyxl>=3.1
  - protobuf>=4.21.1
  - psutil>=5.9
  - pyarrow>=18
  - pyyaml>=6
  - regex>=2025.10.22
  - rich>=13.8
  - safetensors>=0.8
  - scipy>=1.10
  - sentencepiece>=0.2
  - seqeval>=1.2.2
  - transformers>=5.15,<6
  - typing_extensions>=4.12
  - azureml-mlflow>=1.62
