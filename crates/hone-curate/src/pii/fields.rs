//! Fields whose names say what they hold.

const NAMES: [(&str, &[&str]); 9] = [
    ("PHONE_NUMBER", &["phone", "telephone", "tel", "mobile", "fax", "cellphone"]),
    ("NATIONAL_ID", &["ssn", "socialsecurity", "nationalid", "nino"]),
    ("ID_NUMBER", &["passport", "taxid", "driverslicense", "driverlicense", "drivinglicence"]),
    ("CREDIT_CARD", &["creditcard", "cvv", "cvc"]),
    ("SECRET", &["password", "passwd", "pwd", "passcode", "pin", "apikey", "accesstoken", "secretkey"]),
    ("POSTCODE", &["zip", "zipcode", "postcode", "postalcode"]),
    ("ADDRESS", &["street", "streetaddress", "homeaddress", "addressline"]),
    ("DATE", &["dob", "dateofbirth", "birthdate", "birthday"]),
    ("PERSON", &["firstname", "lastname", "fullname", "givenname", "familyname", "middlename", "surname"]),
];
/// A longer value is a text about the thing.
const LONGEST_VALUE: usize = 120;

pub fn field_types() -> impl Iterator<Item = &'static str> {
    NAMES.iter().map(|own| own.0)
}

/// The type of all of `value`, by the last words of its field's `path`, such as `user.home_phone_number`.
pub fn type_of_field(path: &str, value: &str) -> Option<&'static str> {
    let value = value.trim();
    let is_flag = ["", "true", "false", "yes", "no", "0", "1", "none", "null", "n/a"]
        .iter()
        .any(|own| value.eq_ignore_ascii_case(own));
    if is_flag || value.len() > LONGEST_VALUE {
        return None;
    }
    let (mut words, mut was_lower) = (Vec::<String>::new(), false);
    for letter in path.chars() {
        if words.is_empty() || !letter.is_alphabetic() || (was_lower && letter.is_uppercase()) {
            words.push(String::new());
        }
        was_lower = letter.is_lowercase();
        words.last_mut()?.extend(letter.to_lowercase().filter(|own| own.is_alphabetic()));
    }
    words.retain(|word| !["", "number", "no", "num"].contains(&&word[..]));
    let ending = |len: usize| words[words.len().saturating_sub(len)..].concat();
    let kind = NAMES.iter().find(|(_, names)| (1..=3).any(|len| names.contains(&&ending(len)[..])))?.0;
    let needs_digit = !["SECRET", "ADDRESS", "PERSON"].contains(&kind);
    (!needs_digit || value.contains(char::is_numeric)).then_some(kind)
}
