"""A chat page on `useStream` from `@langchain/react`. See README.md."""
