"""The frozen LightningModules, and the weights behind them."""
