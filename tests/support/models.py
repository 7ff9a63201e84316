"""Tiny models of each family with random weights, and that family's real tokenizer class over a small vocabulary."""

import string

import torch
import transformers
from huggingface_hub import snapshot_download
from tokenizers.pre_tokenizers import ByteLevel

from tests.support.sample import LABELS, sample_rows

WORDS = sorted({word for words, _ in sample_rows("train") for word in words if word.isalpha() and len(word) <= 7})
CHARACTERS = sorted(string.ascii_letters + string.digits + string.punctuation)
SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}


def numbered(pieces):
    return {piece: number for number, piece in enumerate(dict.fromkeys(pieces))}


def word_piece(tokenizer_class):
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *CHARACTERS, *(f"##{c}" for c in CHARACTERS), *WORDS]
    return tokenizer_class(vocab=numbered(pieces), do_lower_case=False)


def byte_level(tokenizer_class, special):
    merges = [("Ġ", letter) for letter in string.ascii_letters] + [("h", "e"), ("e", "r"), ("i", "n"), ("e", "d")]
    return tokenizer_class(
        vocab=numbered([*special, *sorted(ByteLevel.alphabet()), *map("".join, merges)]), merges=merges
    )


def unigram(tokenizer_class, special, **settings):
    pieces = numbered([*special, "▁", *CHARACTERS, *(f"▁{word}" for word in WORDS)])
    return tokenizer_class(vocab=[(piece, -1.0) for piece in pieces], **settings)


def family_parts(family):
    """The tokenizer, and the settings of the config."""
    roberta_special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    roberta_shape = {**SHAPE, "max_position_embeddings": 514}
    match family:
        case "bert":
            return word_piece(transformers.BertTokenizer), SHAPE
        case "distilbert":
            return word_piece(transformers.DistilBertTokenizer), {
                "dim": 32,
                "n_layers": 2,
                "n_heads": 2,
                "hidden_dim": 64,
            }
        case "roberta":
            return byte_level(transformers.RobertaTokenizer, roberta_special), roberta_shape
        case "xlm-roberta":
            return unigram(transformers.XLMRobertaTokenizer, roberta_special), roberta_shape
        case "modernbert":
            ids = {"cls_token_id": 0, "sep_token_id": 2, "bos_token_id": 0, "eos_token_id": 2}
            return byte_level(transformers.RobertaTokenizer, roberta_special), {**SHAPE, **ids, "local_attention": 16}
        case "deberta-v2":
            tokenizer = unigram(transformers.DebertaV2Tokenizer, ["[PAD]", "[CLS]", "[SEP]", "[UNK]", "[MASK]"])
            return tokenizer, {**SHAPE, "relative_attention": True, "pos_att_type": ["p2c", "c2p"]}
        case "gpt2":
            tokenizer = byte_level(transformers.GPT2Tokenizer, ["<|endoftext|>"])
            return tokenizer, {"n_embd": 32, "n_layer": 2, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
        case "t5":
            tokenizer = unigram(transformers.T5Tokenizer, ["<pad>", "</s>", "<unk>"], extra_ids=0)
            return tokenizer, {"d_model": 32, "num_layers": 2, "num_heads": 2, "d_kv": 16, "d_ff": 64}


FAMILIES = ["bert", "distilbert", "roberta", "xlm-roberta", "modernbert", "deberta-v2", "gpt2", "t5"]


def save_tiny_model(family, folder, head=True, **settings):
    """With `head`, it has one for the sample's labels, so that any loop starts from the same weights."""
    tokenizer, shape = family_parts(family)
    shape = {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id, **shape, **settings}
    config = transformers.AutoConfig.for_model(family, id2label=dict(enumerate(LABELS)), **shape)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = (transformers.AutoModelForTokenClassification if head else transformers.AutoModel).from_config(config)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def download(name):
    """A pretrained model's folder, for ranks, which stay offline."""
    wanted = ["*.json", "*.txt", "*.model", "model.safetensors"]
    return snapshot_download(name, allow_patterns=wanted, ignore_patterns=["*/*"])
