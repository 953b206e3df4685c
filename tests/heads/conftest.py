from functools import cache
from typing import NamedTuple

import pytest
import torch

from nybble.engine.head_drafter import DraftSampler, HeadDrafter
from nybble.engine.plan import Chunk
from tests.heads.published import write_mtp
from tests.tiny import relative_error


class SeenDraft(NamedTuple):
    chunk: Chunk
    logits: list


class Drafts(list):
    """Every draft of the test, with the head's logits."""

    def errors(self, oracle_of):
        """`oracle_of` gives a request's oracle. Drafts for a sequence that had ended are left out."""
        errors = []
        for seen in self:
            chunk = seen.chunk
            token_ids = chunk.sequence.token_ids[: chunk.end].tolist()
            if len(chunk.sequence.token_ids) > chunk.end:
                got, expected = torch.stack(seen.logits), oracle_of(chunk.sequence.request)(token_ids, chunk.draft)
                assert torch.equal(got.isfinite(), expected.isfinite())
                errors.append(relative_error(got[got.isfinite()], expected[got.isfinite()]))
        return torch.tensor(errors)

    def check(self, oracle, limit=2e-4):
        errors = self.errors(lambda request: oracle)
        assert len(errors) > 1 and errors.max() < limit


@pytest.fixture
def drafts(monkeypatch):
    """With no measured cost, all drafts have the full length."""
    seen, rows = Drafts(), []
    run, draft = DraftSampler.run, HeadDrafter.draft

    def watched_run(sampler, *arguments):
        result = run(sampler, *arguments)
        rows.append(result[0].cpu().clone())
        return result

    def watched_draft(drafter, chunks, sampled):
        result = draft(drafter, chunks, sampled)
        for chunk in [chunk for chunk in chunks if chunk.num_drafts]:
            passes = rows[-result.num_passes :][: chunk.num_drafts]
            seen.append(SeenDraft(chunk, [logits[result.rows[chunk.sequence]] for logits in passes]))
        return result

    monkeypatch.setattr(DraftSampler, "run", watched_run)
    monkeypatch.setattr(HeadDrafter, "draft", watched_draft)
    monkeypatch.setattr("nybble.engine.cost_model.CostModel.observe", lambda *_: None)
    return seen


@pytest.fixture(scope="session")
def with_mtp(tmp_path_factory):
    """Gives the folder of a family's tiny model, which no test may change, and the oracle of its MTP layer."""

    @cache
    def written(name):
        root = tmp_path_factory.mktemp(name)
        return root / "model", write_mtp(root, name)

    return written
