# How hard the distortions are: a plain fully connected network, trained for about two minutes.
columns:
  - {title: Error %, key: test/error, scale: 100, digits: 2}
  - {title: Steps, key: steps, digits: 0}
published_title: Paper's FCN
rows:
  r: {label: R, overrides: [experiment=stn_mnist_fcn, data.distortion=r], published: 2.1}
  rts:
    label: RTS
    overrides: [experiment=stn_mnist_fcn, data.distortion=rts, trainer.max_steps=8000]
    published: 5.2
  p: {label: P, overrides: [experiment=stn_mnist_fcn, data.distortion=p], published: 3.1}
  e: {label: E, overrides: [experiment=stn_mnist_fcn, data.distortion=e], published: 3.2}
  tc:
    label: TC
    overrides: [experiment=stn_mnist_fcn, data.distortion=tc, trainer.max_steps=4500]
    published: 13.2
