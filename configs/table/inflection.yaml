# CopyNet on eight languages of SIGMORPHON 2018, medium size, beside the winning system.
columns:
  - {title: Exact match %, key: test/exact_match, scale: 100, digits: 1}
published_title: Winner, 2018
mean: true
rows:
  arabic:
    label: Arabic
    overrides: [experiment=copynet_inflection, data.language=arabic]
    published: 79.4
  english:
    label: English
    overrides: [experiment=copynet_inflection, data.language=english]
    published: 94.5
  finnish:
    label: Finnish
    overrides: [experiment=copynet_inflection, data.language=finnish]
    published: 82.8
  german:
    label: German
    overrides: [experiment=copynet_inflection, data.language=german]
    published: 80.1
  navajo:
    label: Navajo
    overrides: [experiment=copynet_inflection, data.language=navajo]
    published: 54.3
  russian:
    label: Russian
    overrides: [experiment=copynet_inflection, data.language=russian]
    published: 86.9
  spanish:
    label: Spanish
    overrides: [experiment=copynet_inflection, data.language=spanish]
    published: 91.4
  turkish:
    label: Turkish
    overrides: [experiment=copynet_inflection, data.language=turkish]
    published: 90.7
