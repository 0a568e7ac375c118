import random
import string

import pytest

from turnkeep_core.derivation.secret_masking import MASK, mask_secrets, mask_secrets_across_texts


@pytest.mark.parametrize(
    ("template", "secret"),
    [
        ("Connect to postgres://app:{}@db.example:5432/shop", "swordfish"),
        ("redis://:{}@localhost", "p@ss-word"),
        ("It fails with deploy:{}@10.0.0.7", "hunter2"),
        ("The router is admin / {}.", "hunter22"),
        ("ann@example.com / {}", "Summer2024!"),
        ("My login is jsmith/{}, can you check?", "blue42sky"),
        ("Log in with root / {}", "swordfish"),
        ("jsmith / {}", "hunter22"),
        ("账号是 zhangsan / {}，帮我看看", "abc12345"),
        ("Here you go: {}", "q7Xk2LmP9vRt4ZbN"),
        ("Try {} instead.", "Tr0ub4dor&3"),
        ("用这个{}试试", "xK9#mQ2$vL"),
    ],
)
def test_unlabeled_secret_is_masked(template, secret):
    assert mask_secrets(template.format(secret)) == template.format(MASK)


@pytest.mark.parametrize(
    "text",
    [
        *("Order 112-4839201-5567321 and ORD-2024-A8K3ZQ91", "Order#A12b34", "Tracking 1Z999AA10123456784"),
        *(
            "My order number is q7Xk2LmP9vRt4ZbN",
            "订单号是q7Xk2LmP9vRt4ZbN",
            "Flights BA2490 / LH1234",
            "CA1831/MU5101",
        ),
        *("Qwen2.5-72B-Instruct", "Qwen2VLForConditionalGeneration", "iPhone15ProMax", "WH-1000XM5", "RTX4090TiOC24G"),
        *("llama3 / mistral7b", "meta-llama/llama3-8b", "Is it python / python3 here?", "admin / editor", "and/or"),
        *("3f2a9c1e7b4d8a6f0c5e2b9d1a7f4c8e6b3d0a5f", "7d1f0c52-3b0e-4c57-9a55-0c2f4e1a9b10", "R&D2024", "react@18"),
        *("https://example.com/d/q7Xk2LmP9vRt4ZbN/edit", "https://example.com/watch?v=q7Xk2LmP9vRt4ZbN"),
        *("mailto:ann@example.com", "Email:ann@example.com", "ann@example.com / ann2@example.org", "10:30@home"),
        *("git@example.com:team/app2024.git", "/home/admin/backup2024", "The login / signup page"),
    ],
)
def test_identifier_is_not_masked(text):
    assert mask_secrets(text) == text


def test_most_random_tokens_are_masked():
    rng = random.Random(0)
    tokens = ["".join(rng.choices(string.ascii_letters + string.digits, k=24)) for _ in range(200)]
    assert [mask_secrets(token) for token in tokens].count(MASK) >= 170


@pytest.mark.parametrize(
    ("question", "template", "secret"),
    [
        ("What's your wifi password?", "{}", "sunflower"),
        ("What is the passphrase?", "It's {}.", "correct horse battery staple"),
        ("Please enter your 4-digit PIN.", "Sure, {}. Is that all?", "4821"),
        ("Could you read me the code we sent?", "{}", "482 913"),
        ("Thanks. And the password?", "I think I used {} there", "hunter2"),
        ("请告诉我您收到的验证码。", "是{}，快点", "482913"),
        ("你的密码是多少？", "{}", "woaini"),
    ],
)
def test_answer_to_a_request_for_a_secret_is_masked(question, template, secret):
    assert mask_secrets_across_texts([question, template.format(secret)]) == [question, template.format(MASK)]


@pytest.mark.parametrize(
    "texts",
    [
        ["What is your password?", "I forgot it, sorry."],
        ["What is your password?", "Never mind"],
        ["When did you last change your password?", "In 2023"],
        ["Which password manager do you use?", "1Password"],
        ["What is your zip code?", "94110"],
        ["What is your order number?", "A8K3ZQ91"],
        ["您的订单号是多少？", "20240301"],
    ],
)
def test_other_answer_is_not_masked(texts):
    assert mask_secrets_across_texts(texts) == texts


@pytest.mark.parametrize(
    "text",
    [
        "a password is worse than a passkey",
        "Thinks a passphrase is much safer than a PIN.",
        "An API key is less secure than OAuth",
        "Her password is stored in a password manager",
        "My password is wrong!",
    ],
)
def test_description_of_a_password_is_not_masked(text):
    assert mask_secrets(text) == text


@pytest.mark.parametrize("secret", ["hunter", "worse", "stored", "too$hort1", "an@123", "not-telling"])
def test_labeled_password_that_resembles_a_description_is_masked(secret):
    template = "My password is {} rather than the old one"
    assert mask_secrets(template.format(secret)) == template.format(MASK)
