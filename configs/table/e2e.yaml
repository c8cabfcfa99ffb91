# The pointer-generator on E2E, beside the challenge's baseline, TGen.
columns:
  - {title: BLEU, key: test/bleu, digits: 2}
  - {title: ROUGE-L, key: test/rougeL, digits: 1}
published_title: TGen
rows:
  pointer: {label: Pointer-generator, overrides: [experiment=pointer_e2e], published: 65.93}
