def total(prices, discount_percent=0):
    """The sum of the prices, less the discount."""
    subtotal = sum(prices)
    return subtotal - discount_percent
