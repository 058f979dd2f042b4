from django.contrib.auth.models import User
from django.core import mail
from django.core.management import CommandError, call_command
from django.db import transaction
from django.test import TestCase
from django.urls import reverse

from campaigns import actions
from campaigns.models import Campaign
from campaigns.tasks import schedule_sends, send_message
from celery_safeguards.testing import CaptureTasksMixin


class CampaignTests(CaptureTasksMixin, TestCase):
    @classmethod
    def setUpTestData(cls):
        cls.campaign = Campaign.objects.create(subject="Spring sale")
        cls.ada = cls.campaign.recipients.create(address="ada@example.com")

    def test_a_late_clean_up_spares_the_sends_of_the_next_start(self):
        actions.start(self.campaign.pk)
        self.captured_tasks.run(schedule_sends)
        actions.stop(self.campaign.pk)
        actions.start(self.campaign.pk)
        self.captured_tasks.run(schedule_sends)
        self.captured_tasks.run(queue="slow")

        sends = self.captured_tasks.run(send_message)

        self.assertEqual([send.state for send in sends], ["REVOKED", "SUCCESS"])
        self.assertEqual([message.to for message in mail.outbox], [["ada@example.com"]])

    def test_a_pause_keeps_the_queued_sends(self):
        actions.start(self.campaign.pk)
        self.captured_tasks.run(schedule_sends)
        actions.pause(self.campaign.pk)

        self.assertEqual([send.state for send in self.captured_tasks.run()], ["PAUSED"])
        actions.resume(self.campaign.pk)

        self.assertEqual([send.state for send in self.captured_tasks.run()], ["SUCCESS"])

    def test_a_running_campaign_with_nothing_queued_raises_the_alarm(self):
        actions.start(self.campaign.pk)
        self.assertEqual(actions.stalled(), [])

        self.captured_tasks.clear()

        with self.assertRaisesMessage(CommandError, f"queued: campaigns {self.campaign.pk}."):
            call_command("check_campaigns")

    def test_the_scheduler_waits_for_the_commit(self):
        with transaction.atomic():
            actions.start(self.campaign.pk)
            self.captured_tasks.assert_not_enqueued(schedule_sends)

        self.captured_tasks.assert_enqueued(schedule_sends, campaign_id=self.campaign.pk)

    def test_a_stop_that_rolls_back_stops_nothing(self):
        actions.start(self.campaign.pk)
        with transaction.atomic():
            actions.stop(self.campaign.pk)
            transaction.set_rollback(True)

        self.captured_tasks.run()

        self.assertEqual(len(mail.outbox), 1)

    def test_a_cancelled_campaign_sends_nothing_and_cannot_start(self):
        actions.start(self.campaign.pk)
        self.captured_tasks.run(schedule_sends)
        actions.cancel(self.campaign.pk)
        actions.start(self.campaign.pk)

        self.captured_tasks.assert_not_enqueued(schedule_sends)
        self.assertEqual(
            [send.state for send in self.captured_tasks.run(send_message)], ["REVOKED"]
        )

    def test_a_send_that_is_delivered_twice_mails_once(self):
        actions.start(self.campaign.pk)
        send_message.delay(self.campaign.pk, self.ada.pk)

        self.captured_tasks.run()

        self.assertEqual(len(mail.outbox), 1)

    def test_a_preview_from_the_admin_outlives_a_pause(self):
        self.client.force_login(User.objects.create_superuser("editor", "editor@example.com"))
        for action, said in [
            ("start", "“Spring sale” was started."),
            ("preview", "is on its way to editor@example.com."),
            ("resume", "“Spring sale” was not resumed: it is running."),
            ("pause", "“Spring sale” was paused."),
        ]:
            page = self.client.post(
                reverse("admin:campaigns_campaign_changelist"),
                {"action": action, "_selected_action": self.campaign.pk},
                follow=True,
            )
            self.assertContains(page, said)

        self.captured_tasks.run()

        self.assertEqual([message.to for message in mail.outbox], [["editor@example.com"]])
