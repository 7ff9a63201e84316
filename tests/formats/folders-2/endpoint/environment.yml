name: ner_trainer
channels:
- conda-forge
dependencies:
- python=3.11
- pip
- pip:
  - --extra-index-url https://download.pytorch.org/whl/cpu
  - torch==2.13.0+cpu
  - chardet==7.7.0
  - datasets==5.2.0
  - huggingface_hub==2.8.0
  - numpy==2.4.6
  - pandas==3.1.2
  - protobuf==7.37.1
  - psutil==7.2.2
  - pyarrow==27.0.0
  - pyyaml==6.0.5
  - regex==2026.12.23
  - rich==15.0.0
  - safetensors==0.8.0
  - scipy==1.17.1
  - sentencepiece==0.2.3
  - tokenizers==0.23.3
  - transformers==5.27.1
  - typing_extensions==4.16.0
  - onnxruntime==1.32.0
  - azureml-inference-server-http==1.5.1
