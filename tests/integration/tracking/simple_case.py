from django.test import SimpleTestCase

from tests.integration.tracking import tasks


class Sending(SimpleTestCase):
    def test_a_call_returns_its_result(self):
        self.assertTrue(tasks.quiet.delay().id)
