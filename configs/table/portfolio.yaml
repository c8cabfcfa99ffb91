# Next month's covariance of 20 US stocks, tested from 2015 to 2022.
columns:
  - {title: QLIKE, key: test/qlike, digits: 3}
  - {title: "Minimum-variance volatility, %", key: test/min_variance_vol, digits: 2}
rows:
  network: {label: Pair network, overrides: [experiment=symmetric_portfolio]}
  sample: {label: Sample covariance, like: network, keys: [baseline/sample/qlike, baseline/sample/min_variance_vol]}
  ledoit_wolf: {label: Ledoit-Wolf, like: network, keys: [baseline/ledoit_wolf/qlike, baseline/ledoit_wolf/min_variance_vol]}
  ewma_94: {label: EWMA 0.94, like: network, keys: [baseline/ewma_94/qlike, baseline/ewma_94/min_variance_vol]}
  ewma_97: {label: EWMA 0.97, like: network, keys: [baseline/ewma_97/qlike, baseline/ewma_97/min_variance_vol]}
