kind: basket_pricer
width: 16
dropout: 0.0
