"""Operations on traced tensors."""
