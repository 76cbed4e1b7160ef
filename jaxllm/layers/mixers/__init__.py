"""The modules through which a token meets the earlier ones: attention and recurrent layers."""
