import unittest

from prices import total


class TotalTest(unittest.TestCase):
    def test_without_a_discount(self):
        self.assertEqual(total([20, 30]), 50)

    def test_a_discount_is_a_percentage(self):
        self.assertEqual(total([20, 30], discount_percent=10), 45)
