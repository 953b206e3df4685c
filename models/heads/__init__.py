"""Draft heads: small models that go on from a target's hidden states."""
