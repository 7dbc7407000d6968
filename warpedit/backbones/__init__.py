"""timm, transformers and the papers' small ResNets behind one protocol."""
