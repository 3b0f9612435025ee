"""The forward values that the backward pass needs: recomputed, reloaded, taped or checkpointed."""
