# Spatial transformer on distorted MNIST, beside the ST-CNN of Jaderberg et al. 2015.
columns:
  - {title: Error %, key: test/error, scale: 100, digits: 2}
  - {title: Steps, key: steps, digits: 0}
published_title: Paper
rows:
  r:
    label: R, affine
    overrides: [experiment=stn_mnist, data.distortion=r, trainer.max_steps=4000]
    published: 0.7
  rts:
    label: RTS, affine
    overrides: [experiment=stn_mnist, data.distortion=rts]
    published: 0.5
  rts_none:
    label: RTS, no transformer
    overrides: [experiment=stn_mnist, data.distortion=rts, model.transform=none]
    published: 0.8
  p:
    label: P, projective
    overrides:
      [experiment=stn_mnist, data.distortion=p, model.transform=projective, data.wobble=0]
    published: 0.8
  e:
    label: E, spline
    overrides:
      [experiment=stn_mnist, data.distortion=e, model.transform=tps, data.wobble=0, trainer.max_steps=4000]
    published: 1.1
  tc:
    label: TC, affine
    overrides: [experiment=stn_mnist, data.distortion=tc, trainer.max_steps=2500]
    published: 1.7
  tc_none:
    label: TC, no transformer
    overrides: [experiment=stn_mnist, data.distortion=tc, model.transform=none, trainer.max_steps=2500]
    published: 3.5
  addition:
    label: Addition, affine
    overrides: [experiment=stn_addition]
    published: 5.8
