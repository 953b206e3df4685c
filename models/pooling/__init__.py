"""From a text's hidden states to its embedding or its score."""
