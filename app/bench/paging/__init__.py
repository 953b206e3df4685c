"""The experiments of the PagedAttention paper (Kwon et al., SOSP 2023), on our scheduler and block pool."""
