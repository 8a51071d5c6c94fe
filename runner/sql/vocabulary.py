"""What is known of functions, by their names in lower case, and of the kinds of sqlglot's expressions."""

import re


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


CLOCKS = _words("""
    now today ago get_current_time get_current_timestamp transaction_timestamp current_localtime current_localtimestamp
    current_timestamp current_time current_datetime localtime localtimestamp clock_timestamp statement_timestamp getdate
    sysdate pg_postmaster_start_time pg_conf_load_time
""")

# Those of them that give the present moment, and the types in which it stays on the same day.
MOMENTS = _words("now current_timestamp current_datetime get_current_timestamp transaction_timestamp")
MOMENT_TYPES = ("timestamp", "timestampntz", "timestamptz", "datetime")

# Randomness, sequences, and the state of the session.
IMPURE = _words("""
    random rand setseed uuid uuidv4 uuidv7 gen_random_uuid generate_uuid reservoir_quantile nextval currval getvariable
    current_setting current_connection_id current_database current_catalog current_query current_query_id current_schema
    current_schemas current_transaction_id txid_current in_search_path current_user current_role session_user user
    version stats sleep_ms write_log vector_type
""")

# Outside BigQuery these need no parentheses, and sqlglot may take them for columns.
BARE_SESSION_VALUES = _words("current_user current_role current_catalog current_schema session_user user")

# How DuckDB spells syntax such as `trim(x)`, `extract(...)` and `[1]` in the views and macros that it keeps.
DUCKDB_SYNTAX = _words("""
    main.trim main.ltrim main.rtrim main.substring main.position main.date_part main.list_value main.struct_pack
    main.row main.map main.timezone main.like_escape main.list_apply
""")

# BigQuery's models, and its ciphers, which draw random numbers or use keys that are kept elsewhere.
IMPURE_FAMILIES = frozenset({"ml", "ai", "aead", "keys", "obj"})

# Table functions that read files, other systems, the catalog, or a table that is named by a value.
OPAQUE = re.compile(
    r"(read|parquet|duckdb|pragma|iceberg|delta|ducklake|postgres|mysql|sqlite)_\w+|\w+_scan|st_read\w*"
    r"|query|query_table|json_execute_serialized_sql|glob|sniff_csv|summary|histogram|histogram_values|which_secret"
    r"|external_query|external_object_transform|appends|changes|vector_search|gap_fill|range_sessionize"
)

PURE_TABLE_FUNCTIONS = frozenset({"range", "generate_series", "unnest", "repeat", "json_each", "json_tree"})

# Those that sqlglot may have no expression for. A user's own function needs its dataset's name there.
_BIGQUERY = _words("""
    abs acos acosh any_value approx_count_distinct approx_quantiles approx_top_count approx_top_sum array_agg
    array_concat array_concat_agg array_filter array_first array_includes array_includes_all array_includes_any
    array_is_distinct array_last array_length array_max array_min array_reverse array_slice array_sum array_avg
    array_to_string array_transform array_zip bit_and bit_count bit_or bit_xor bool bool_array byte_length cbrt
    char_length character_length contains_substr date_bucket datetime_bucket timestamp_bucket div edit_distance error
    float32 float64 float64_array format from_hex generate_range_array ieee_divide iferror iserror int64 int64_array
    instr json_array json_array_append json_array_insert json_flatten json_keys json_query json_query_array json_remove
    json_set json_type json_value json_value_array lax_bool lax_bool_array lax_float64 lax_float64_array lax_int64
    lax_int64_array lax_string lax_string_array log10 max_by min_by mod normalize_and_casefold nulliferror nullifzero
    octet_length offset ordinal parse_json range range_contains range_end range_intersect range_overlaps range_start
    regexp_substr s2_cellidfrompoint s2_coveringcellids safe_offset safe_ordinal search sha512 string string_array
    to_json to_json_string typeof zeroifnull bag_of_words text_analyze tf_idf hll_count.init hll_count.merge
    hll_count.merge_partial hll_count.extract net.host net.reg_domain net.public_suffix net.ip_from_string
    net.safe_ip_from_string net.ip_to_string net.ip_net_mask net.ip_trunc net.ipv4_from_int64 net.ipv4_to_int64
    kll_quantiles.init_int64 kll_quantiles.init_float64 kll_quantiles.merge_int64 kll_quantiles.merge_float64
    kll_quantiles.merge_point_int64 kll_quantiles.merge_point_float64 kll_quantiles.extract_int64
    kll_quantiles.extract_float64 kll_quantiles.extract_point_int64 kll_quantiles.extract_point_float64
    kll_quantiles.merge_partial st_angle st_area st_asbinary st_asgeojson st_astext st_azimuth st_boundary
    st_boundingbox st_buffer st_bufferwithtolerance st_centroid st_centroid_agg st_closestpoint st_clusterdbscan
    st_contains st_convexhull st_coveredby st_covers st_difference st_dimension st_disjoint st_distance st_dump
    st_dumppoints st_dwithin st_endpoint st_equals st_extent st_exteriorring st_geogfrom st_geogfromgeojson
    st_geogfromtext st_geogfromwkb st_geogpoint st_geogpointfromgeohash st_geohash st_geometrytype st_hausdorffdistance
    st_hausdorffdwithin st_interiorrings st_intersection st_intersects st_intersectsbox st_isclosed st_iscollection
    st_isempty st_isring st_length st_lineinterpolatepoint st_linelocatepoint st_linesubstring st_makeline
    st_makepolygon st_makepolygonoriented st_maxdistance st_npoints st_numgeometries st_numpoints st_perimeter st_pointn
    st_simplify st_snaptogrid st_startpoint st_touches st_union st_union_agg st_within st_x st_y
""")

# All of them, since a macro can have a name that sqlglot knows from another warehouse.
_DUCKDB = _words("""
    abs acos acosh add age aggregate alias any_value apply approx_count_distinct approx_quantile approx_top_k arbitrary
    arg_max arg_max_null arg_max_nulls_last arg_min arg_min_null arg_min_nulls_last argmax argmin array array_agg
    array_aggr array_aggregate array_append array_apply array_cat array_concat array_contains array_cosine_distance
    array_cosine_similarity array_cross_product array_distance array_distinct array_dot_product array_extract
    array_filter array_grade_up array_has array_has_all array_has_any array_indexof array_inner_product array_intersect
    array_length array_negative_dot_product array_negative_inner_product array_pop_back array_pop_front array_position
    array_prepend array_push_back array_push_front array_reduce array_resize array_reverse array_reverse_sort
    array_select array_slice array_sort array_to_json array_to_string array_to_string_comma_default array_transform
    array_unique array_value array_where array_zip ascii asin asinh atan atan2 atanh avg bar base64 bin bit_and
    bit_count bit_length bit_or bit_position bit_xor bitstring bitstring_agg bool_and bool_or can_cast_implicitly
    cardinality cast cast_to_type cbrt ceil ceiling century char_length character_length chr coalesce columns concat
    concat_ws constant_or_null contains corr cos cosh cot count count_if count_star countif covar_pop covar_samp
    create_sort_key cume_dist damerau_levenshtein date date_add date_diff date_part date_sub date_trunc datediff
    datepart datesub datetrunc day dayname dayofmonth dayofweek dayofyear days_in_month decade decode degrees dense_rank
    divide editdist3 element_at encode ends_with entropy enum_code enum_first enum_last enum_range enum_range_boundary
    epoch epoch_ms epoch_ns epoch_us equi_width_bins era error even exp extract factorial favg fdiv fill filter first
    first_value flatten floor fmod format format_bytes formatreadabledecimalsize formatreadablesize from_base64
    from_binary from_hex from_json from_json_strict fsum gamma gcd generate_series generate_subscripts geomean
    geometric_mean get_bit get_type grade_up greatest greatest_common_divisor group_concat grouping grouping_id hamming
    hash hex histogram histogram_exact hour icu_sort_key if ifnull ilike_escape instr is_histogram_other_bin isfinite
    isinf isnan isodow isoyear jaccard jaro_similarity jaro_winkler_similarity json json_array json_array_length
    json_contains json_exists json_extract json_extract_path json_extract_path_text json_extract_string json_group_array
    json_group_object json_group_structure json_keys json_merge_patch json_object json_pretty json_quote json_structure
    json_transform json_transform_strict json_type json_valid json_value julian kahan_sum kurtosis kurtosis_pop lag last
    last_day last_value lcase lcm lead least least_common_multiple left left_grapheme len length length_grapheme
    levenshtein lgamma like_escape list list_aggr list_aggregate list_any_value list_append list_apply
    list_approx_count_distinct list_avg list_bit_and list_bit_or list_bit_xor list_bool_and list_bool_or list_cat
    list_concat list_contains list_cosine_distance list_cosine_similarity list_count list_distance list_distinct
    list_dot_product list_element list_entropy list_extract list_filter list_first list_grade_up list_has list_has_all
    list_has_any list_histogram list_indexof list_inner_product list_intersect list_kurtosis list_kurtosis_pop list_last
    list_mad list_max list_median list_min list_mode list_negative_dot_product list_negative_inner_product list_pack
    list_position list_prepend list_product list_reduce list_resize list_reverse list_reverse_sort list_select list_sem
    list_skewness list_slice list_sort list_stddev_pop list_stddev_samp list_string_agg list_sum list_transform
    list_unique list_value list_var_pop list_var_samp list_where list_zip listagg ln log log10 log2 lower lpad ltrim mad
    make_date make_time make_timestamp make_timestamp_ms make_timestamp_ns make_timestamptz map map_concat map_contains
    map_contains_entry map_contains_value map_entries map_extract map_extract_value map_from_entries map_keys map_values
    max max_by md5 md5_number md5_number_lower md5_number_upper mean median microsecond millennium millisecond min
    min_by minute mismatches mod mode month monthname multiply nanosecond nextafter nfc_normalize normalized_interval
    not_ilike_escape not_like_escape nth_value ntile nullif octet_length ord overlay parse_dirname parse_dirpath
    parse_filename parse_formatted_bytes parse_path percent_rank percentile_cont percentile_disc pi position pow power
    prefix printf product quantile quantile_cont quantile_disc quarter radians range rank rank_dense reduce
    regexp_escape regexp_extract regexp_extract_all regexp_full_match regexp_matches regexp_replace
    regexp_split_to_array regexp_split_to_table regr_avgx regr_avgy regr_count regr_intercept regr_r2 regr_slope
    regr_sxx regr_sxy regr_syy remap_struct repeat replace replace_type reverse right right_grapheme round round_even
    roundbankers row row_number row_to_json rpad rtrim second sem set_bit sha1 sha256 sign signbit sin sinh skewness
    split split_part sqrt st_asbinary st_astext st_aswkb st_aswkt st_crs st_geomfromwkb st_intersects_extent st_setcrs
    starts_with stddev stddev_pop stddev_samp str_split str_split_regex strftime string_agg string_split
    string_split_regex string_to_array strip_accents strlen strpos strptime struct struct_concat struct_contains
    struct_extract struct_extract_at struct_has struct_indexof struct_insert struct_keys struct_pack struct_position
    struct_update struct_values substr substring substring_grapheme subtract suffix sum sum_no_overflow sumkahan switch
    tan tanh time_bucket timetz_byte_comparable timezone timezone_hour timezone_minute to_base to_base64 to_binary
    to_centuries to_days to_decades to_hex to_hours to_json to_microseconds to_millennia to_milliseconds to_minutes
    to_months to_quarters to_seconds to_timestamp to_weeks to_years translate trim trunc try try_cast try_strptime
    typeof ucase unbin unhex unicode union_extract union_tag union_value unlist unnest unpack unpivot_list upper
    url_decode url_encode uuid_extract_timestamp uuid_extract_version var_pop var_samp variance variant_bytes_to_variant
    variant_extract variant_normalize variant_to_parquet_variant variant_typeof wavg week weekday weekofyear
    weighted_avg xor year yearweek
""")

PURE = {"bigquery": _BIGQUERY, "duckdb": _DUCKDB}

# The kinds whose result depends on their arguments alone, besides those that are named after a pure function.
_SYNTAX_KINDS = _words("""
    Aliases All Alter AlterColumn AlterRename Any AtIndex AtTimeZone Between BitwiseAnd BitwiseLeftShift BitwiseNot
    BitwiseOr BitwiseRightShift BitwiseXor Boolean Bracket ByteString CTE CheckColumnConstraint Clone Cluster
    ClusterProperty CollateColumnConstraint Column ColumnConstraint ColumnDef ColumnPosition Comprehension Constraint
    Create Cube DPipe DataType DataTypeParam DefaultColumnConstraint Delete Distance Distinct Dot Drop EQ Escape Except
    ExplodeOuter Fetch ForeignKey FormatJson From FromTimeZone GT GTE Glob Group GroupingSets Having HavingMax HexString
    ILike Identifier IgnoreNulls In IndexParameters Insert IntDiv Intersect Interval IntervalSpan Into Is JSONKeyValue
    JSONPath JSONPathFilter JSONPathKey JSONPathRecursive JSONPathRoot JSONPathScript JSONPathSelector JSONPathSlice
    JSONPathSubscript JSONPathUnion JSONPathWildcard Join Kwarg LT LTE Lambda LanguageProperty Lateral Like LikeProperty
    Limit LimitOptions Literal MacroOverload MacroOverloads Merge Mul NEQ National Neg Not NotNullColumnConstraint Null
    NullSafeEQ NullSafeNEQ OnConflict Order Ordered Overlaps Paren PartitionedByProperty Pivot PivotAlias PivotAny
    PositionalColumn PrimaryKey PrimaryKeyColumnConstraint Properties Property PropertyEQ Pseudocolumn Qualify RawString
    RecursiveWithSearch Reference RenameColumn RespectNulls Return Returning ReturnsProperty Rollup Schema Select
    SimilarTo Slice StabilityProperty Star Sub Subquery Table TableAlias TableColumn TemporaryProperty TruncateTable
    Tuple UnicodeString Union UniqueColumnConstraint UnpivotColumns Update UserDefinedFunction Values Var When Whens
    Where Window WindowSpec With WithinGroup
""")

_FUNCTION_KINDS = _words("""
    AddMonths And ApproxDistinct ApproxPercentileAccumulate ApproxPercentileCombine ApproxPercentileEstimate
    ApproxTopKAccumulate ApproxTopKCombine ApproxTopKEstimate ApproximateSimilarity ArrayAll ArrayAny ArrayCompact
    ArrayConstructCompact ArrayContainedBy ArrayContainsAll ArrayExcept ArrayInsert ArrayOverlaps ArrayRemove
    ArrayRemoveAt ArraySize ArrayUnionAgg ArrayUniqueAgg ArraysZip Base64DecodeBinary Base64DecodeString Base64Encode
    BitmapBitPosition BitmapBucketNumber BitmapConstructAgg BitmapCount BitmapOrAgg BitwiseAndAgg BitwiseCount
    BitwiseOrAgg BitwiseXorAgg Boolnot BoolxorAgg Case CastToStrType CheckJson CityHash64 CodePointsToBytes
    CodePointsToString Collate Collation Compress Convert ConvertTimezone ConvertToCharset CosineDistance Coth Csc Csch
    DateBin DateFromParts DateFromUnixDate DateStrToDate DateToDateStr DateToDi Datetime DatetimeAdd DatetimeDiff
    DatetimeSub DatetimeTrunc DayOfWeekIso DecodeCase DecompressBinary DecompressString DiToDate DotProduct Elt
    EqualNull EuclideanDistance Exists Explode ExplodingGenerateSeries FarmFingerprint FromBase FromBase32
    FromISO8601Date FromISO8601Timestamp FromISO8601TimestampNanos GenerateDateArray GenerateTimestampArray GetExtract
    HashAgg HexDecodeString Hll Host Initcap Inline IsArray IsAscii IsNullValue JSONArrayAgg JSONArrayContains
    JSONBContains JSONBContainsAllTopKeys JSONBContainsAnyTopKeys JSONBContainsTopKey JSONBDeleteAtPath JSONBExists
    JSONBExtract JSONBExtractScalar JSONBObjectAgg JSONBPathExists JSONBool JSONCast JSONExtractArray JSONExtractScalar
    JSONFormat JSONKeysAtDepth JSONObjectAgg JSONStripNulls JSONTable JustifyDays JustifyHours JustifyInterval
    LogicalAnd LogicalOr LowerHex MD5Digest MD5NumberLower64 MD5NumberUpper64 MakeInterval ManhattanDistance MapCat
    MapContainsKey MapDelete MapInsert MapPick MapSize Minhash MinhashCombine MonthsBetween Nanvl Negative NetFunc
    NextDay Normalize NumberToStr Nvl2 ObjectAgg ObjectInsert OpenJSON Or Pad ParseBignumeric ParseDatetime ParseIp
    ParseNumeric ParseTime ParseUrl Posexplode PosexplodeOuter PreviousDay RangeBucket RegDomain RegexpCount RegexpILike
    RegexpInstr RegexpLike RegexpSplit RegrValx RegrValy Rint RtrimmedLength SHA SHA1Digest SHA2 SHA2Digest SafeAdd
    SafeConvertBytesToString SafeDivide SafeFunc SafeMultiply SafeNegate SafeSubtract SearchIp Sec Sech SortArray
    Soundex SoundexP123 Space SplitToTable StPoint Stack StandardHash StarMap StrPosition StrToDate StrToMap StrToTime
    StrToUnix StripNullValue Strtok StrtokToArray Stuff SubstringIndex Time TimeAdd TimeDiff TimeFromParts TimeSlice
    TimeStrToDate TimeStrToTime TimeStrToUnix TimeSub TimeToStr TimeToTimeStr TimeToUnix TimeTrunc Timestamp
    TimestampAdd TimestampDiff TimestampFromParts TimestampLtzFromParts TimestampSub TimestampTrunc TimestampTzFromParts
    ToArray ToBase32 ToBoolean ToChar ToCodePoints ToDecfloat ToDouble ToMap ToNumber ToVariant Transform
    TryBase64DecodeBinary TryBase64DecodeString TryHexDecodeBinary TryHexDecodeString TryToDecfloat TsOrDiToDi TsOrDsAdd
    TsOrDsDiff TsOrDsToDate TsOrDsToDateStr TsOrDsToDatetime TsOrDsToTime TsOrDsToTimestamp UnixDate UnixMicros
    UnixMillis UnixSeconds UnixToStr UnixToTime UnixToTimeStr VarMap VariancePop WeekStart WeightString WidthBucket
    YearOfWeek YearOfWeekIso
""")

# In lower case. Any other kind is impure, so neither a subclass nor a kind that a later sqlglot adds is let in unseen.
PURE_KINDS = {name.replace("_", "").lower() for name in _SYNTAX_KINDS | _FUNCTION_KINDS | _BIGQUERY | _DUCKDB}

CLOCK_KINDS = _words("""
    CurrentDatetime CurrentTime CurrentTimestamp CurrentTimestampLTZ Localtime Localtimestamp Systimestamp UtcDate
    UtcTime UtcTimestamp
""")

# These reach files or tables in ways that the tree does not show.
OPAQUE_KINDS = _words("""
    Command Copy Export LoadData ReadCSV ReadParquet Execute ExecuteSql DynamicIdentifier ExternalProperty Describe
    Summarize Show Predict FeaturesAtTime VectorSearch MLForecast MLTranslate AIForecast GenerateEmbedding GenerateText
    GenerateTable GapFill
""")

REASONS = {
    "TableSample": "reads a sample",
    **dict.fromkeys(("Version", "HistoricalData"), "reads a table as of some time"),
    **dict.fromkeys(("Parameter", "Placeholder", "SessionParameter"), "uses a parameter or a variable"),
    "Declare": "declares a variable",
    "Set": "sets a variable or an option",
}

# The settings that change what a short name means.
NAME_SETTINGS = _words("search_path schema dataset_id dataset_project_id project_id")
