"""Every causal language model of transformers matches it, or is refused by name. The docs say which."""

import pytest
import transformers

from tests.models.wrapped.sweep import MODEL_TYPES, PAGE, RESULTS, listed_outcomes, outcome_of

pytestmark = pytest.mark.filterwarnings("ignore")  # transformers' own, about its many models

QUICK = ("gemma2", "qwen2_moe", "gpt_neox", "bloom", "jamba")
# One of each shape, since the sweep has covered their native families.
FORCED = ("llama", "gemma4_text", "gpt_oss", "gpt2", "opt", "deepseek_v3", "ministral3", "mixtral", "gemma4_unified")
MULTIMODAL = ("llava_next", "aya_vision", "internvl", "ovis2_5", "step3p7")
IS_CURRENT = f"{RESULTS} {transformers.__version__}\n" in PAGE.read_text()


@pytest.mark.parametrize(
    "model_type", [pytest.param(name, marks=() if name in QUICK else pytest.mark.long) for name in MODEL_TYPES]
)
def test_a_model_matches_or_is_refused_as_the_docs_say(tmp_path, model_type):
    outcome = outcome_of(model_type, tmp_path)
    if IS_CURRENT:
        assert outcome.listed_as() == listed_outcomes()[model_type], "Run python -m tests.models.wrapped.sweep"


def test_the_docs_list_every_model_and_over_a_hundred_that_match():
    listed = listed_outcomes()
    assert sum(row in ("native", "transformers") for row in listed.values()) >= 100
    assert not IS_CURRENT or sorted(listed) == MODEL_TYPES
    assert "Qwen3.6" in PAGE.read_text() and "Qwen3.8" in PAGE.read_text()


@pytest.mark.long
@pytest.mark.parametrize("model_type", FORCED + MULTIMODAL)
def test_native_families_and_multimodal_models_run_as_transformers_modules(tmp_path, model_type):
    assert outcome_of(model_type, tmp_path, model_impl="transformers").kind == "transformers"
