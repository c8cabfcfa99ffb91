"""The keyframe selector of Rochan, Ye and Wang (2018), trained through a hard top-k choice."""
