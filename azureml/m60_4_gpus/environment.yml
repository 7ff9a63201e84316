name: ner_trainer
channels:
- conda-forge
dependencies:
- python=3.11
- pip
- pip:
  - --extra-index-url https://download.pytorch.org/whl/cu126
  - torch==2.13.0+cu126
  - accelerate>=1.16,<2
  - charset-normalizer>=3.4
  - datasets>=5.2,<6
  - evaluate>=0.4.6,<0.5
  - jinja2>=3.1.6
  - numpy>=2
  - openpyxl>=3.1
  - psutil>=6
  - pyarrow>=21
  - pyyaml>=6
  - rich>=14
  - safetensors>=0.8
  - scipy>=1.13
  - seqeval>=1.2.2
  - transformers>=5.27,<6
  - azureml-mlflow>=1.62
