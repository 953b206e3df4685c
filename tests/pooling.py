"""Tiny random embedding models and rerankers, with the files that sentence-transformers would save."""

import json
import string

import torch
import transformers
from safetensors.torch import save_file

from tests.tiny import VOCAB_SIZE, randomize, write_tokenizer

PIECES = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase, *".,?:A"]
PIECES += [f"##{letter}" for letter in string.ascii_lowercase]
TEXTS = ["a", "the cat sat on the mat.", "where is it?", "rain, then sun, then more rain and some snow", "two words"]
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = {"num_key_value_heads": 2, "head_dim": 16, "bos_token_id": 0, "eos_token_id": 1}
ENCODERS = {
    "bert": {},
    "roberta": {"type_vocab_size": 1},
    "xlm-roberta": {"type_vocab_size": 1},
    "mpnet": {},
    "distilbert": {"hidden_dim": 96},
    "nomic_bert": {},
    "modernbert": {
        **dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 2),
        "local_attention": 8,
        "global_attn_every_n_layers": 2,
        "classifier_pooling": "mean",
    },
}


def write_model(folder, family="bert", auto=transformers.AutoModel, **settings):
    own = ENCODERS.get(family, DECODER)
    shared = {"vocab_size": VOCAB_SIZE, "max_position_embeddings": 320, "pad_token_id": 1, "num_labels": 1}
    torch.manual_seed(0)
    model = auto.from_config(transformers.AutoConfig.for_model(family, **SIZES | shared | own | settings))
    randomize(model)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("LayerNorm.weight"):
                parameter += 1
    model.save_pretrained(folder)
    if family in ENCODERS:
        inputs = ["input_ids", "attention_mask", *(["token_type_ids"] if family in ("bert", "nomic_bert") else [])]
        vocab = {piece: index for index, piece in enumerate(PIECES)}
        transformers.BertTokenizer(vocab, model_input_names=inputs).save_pretrained(folder)
    else:
        write_tokenizer(folder)
    return folder


def write_modules(folder, *modules, transformer=None, **settings):
    """Each module is its class, its config, and perhaps its tensors."""
    listed = [{"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (kind, config, *tensors) in enumerate(modules, 1):
        place = folder / f"{index}_{kind}"
        listed.append(
            {"idx": index, "name": str(index), "path": place.name, "type": f"sentence_transformers.models.{kind}"}
        )
        if config is not None:
            place.mkdir(exist_ok=True)
            (place / "config.json").write_text(json.dumps(config))
        if tensors:
            save_file(tensors[0], place / "model.safetensors")
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "sentence_bert_config.json").write_text(json.dumps(transformer or {}))
    (folder / "config_sentence_transformers.json").write_text(json.dumps(settings))
    return folder


@torch.no_grad()
def oracle_hidden(folder, texts):
    """Each text's last hidden states. A text may be token ids."""
    model, tokenizer = transformers.AutoModel.from_pretrained(folder).eval(), _tokenizer(folder)
    prompts = [tokenizer.encode(text) if isinstance(text, str) else text for text in texts]
    return [model(torch.tensor([prompt])).last_hidden_state[0] for prompt in prompts]


def oracle_embeddings(folder, texts, pool=lambda hidden: hidden.mean(0)):
    return torch.nn.functional.normalize(torch.stack([*map(pool, oracle_hidden(folder, texts))]))


@torch.no_grad()
def oracle_scores(folder, query, documents, **cut):
    """Before any activation."""
    model, tokenizer = (
        transformers.AutoModelForSequenceClassification.from_pretrained(folder).eval(),
        _tokenizer(folder),
    )
    pairs = [tokenizer([query], [document], return_tensors="pt", **cut) for document in documents]
    return torch.stack([model(**pair).logits[0, 0] for pair in pairs])


def embeddings_of(results):
    return torch.tensor([result.outputs.embedding for result in results])


def scores_of(results):
    return torch.tensor([result.outputs.score for result in results])


def assert_close(got, expected, tolerance=2e-4):
    torch.testing.assert_close(torch.as_tensor(got), expected, atol=tolerance, rtol=0)


def _tokenizer(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)
