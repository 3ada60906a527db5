"""Long-term memory that threads share: `store.base`, `store.memory` and `store.sqlite`."""
