"""The kinds of sqlglot expression whose result depends on their arguments alone. Any other kind is impure.

They are matched by exact name, so neither a subclass nor a kind that a later sqlglot adds is let in unseen.
"""


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_QUERY_SYNTAX = _words("""
    All Any Column Literal Var WithinGroup Pseudocolumn Identifier Star Null Boolean Dot Kwarg Alias PivotAlias PivotAny
    Aliases Bracket IgnoreNulls RespectNulls HavingMax Slice Filter Ordered Add BitwiseAnd BitwiseLeftShift BitwiseOr
    BitwiseRightShift BitwiseXor Div Overlaps DPipe EQ NullSafeEQ NullSafeNEQ PropertyEQ Distance Escape Glob GT GTE
    ILike IntDiv Is Like LT LTE Mod Mul NEQ SimilarTo Sub BitwiseNot Not Paren Neg AtIndex AtTimeZone FromTimeZone
    Between Distinct In DataTypeParam DataType IntervalSpan Interval RecursiveWithSearch With CTE TableAlias BitString
    HexString ByteString RawString UnicodeString ColumnDef From Having National Fetch Group Cube Rollup GroupingSets
    Lambda Limit LimitOptions Join Lateral Offset Order Qualify Tuple Table Union Except Intersect Values Schema Select
    Subquery Pivot UnpivotColumns Window WindowSpec Where JSON JSONPath JSONPathFilter JSONPathKey JSONPathRecursive
    JSONPathRoot JSONPathScript JSONPathSlice JSONPathSelector JSONPathSubscript JSONPathUnion JSONPathWildcard
    FormatJson JSONKeyValue JSONValue TableColumn Comprehension PositionalColumn ExplodeOuter
""")

_STATEMENT_SYNTAX = _words("""
    Insert Update Delete Merge When Whens OnConflict Returning TruncateTable Create Drop Alter AlterColumn AlterRename
    RenameColumn ColumnPosition Clone Into ColumnConstraint Constraint NotNullColumnConstraint DefaultColumnConstraint
    PrimaryKeyColumnConstraint UniqueColumnConstraint CheckColumnConstraint CollateColumnConstraint PrimaryKey
    ForeignKey Reference IndexParameters Properties Property TemporaryProperty PartitionedByProperty ClusterProperty
    Cluster LikeProperty UserDefinedFunction MacroOverloads MacroOverload ReturnsProperty LanguageProperty
    StabilityProperty Return
""")

_FUNCTIONS = _words("""
    Abs Acos Acosh AddMonths And AnyValue Apply ApproxDistinct ApproxPercentileAccumulate ApproxPercentileCombine
    ApproxPercentileEstimate ApproxQuantile ApproxQuantiles ApproxTopK ApproxTopKAccumulate ApproxTopKCombine
    ApproxTopKEstimate ApproxTopSum ApproximateSimilarity ArgMax ArgMin Array ArrayAgg ArrayAll ArrayAny ArrayAppend
    ArrayCompact ArrayConcat ArrayConcatAgg ArrayConstructCompact ArrayContainedBy ArrayContains ArrayContainsAll
    ArrayDistinct ArrayExcept ArrayFilter ArrayFirst ArrayInsert ArrayIntersect ArrayLast ArrayMax ArrayMin
    ArrayOverlaps ArrayPosition ArrayPrepend ArrayRemove ArrayRemoveAt ArrayReverse ArraySize ArraySlice ArraySort
    ArraySum ArrayToString ArrayUnionAgg ArrayUniqueAgg ArraysZip Ascii Asin Asinh Atan Atan2 Atanh Avg
    Base64DecodeBinary Base64DecodeString Base64Encode BitLength BitmapBitPosition BitmapBucketNumber BitmapConstructAgg
    BitmapCount BitmapOrAgg BitwiseAndAgg BitwiseCount BitwiseOrAgg BitwiseXorAgg Booland Boolnot Boolor BoolxorAgg
    ByteLength Case Cast CastToStrType Cbrt Ceil CheckJson Chr CityHash64 Coalesce CodePointsToBytes CodePointsToString
    Collate Collation Columns Compress Concat ConcatWs Contains Convert ConvertTimezone ConvertToCharset Corr Cos Cosh
    CosineDistance Cot Coth Count CountIf CovarPop CovarSamp Csc Csch CumeDist Date DateAdd DateBin DateDiff
    DateFromParts DateFromUnixDate DateStrToDate DateSub DateToDateStr DateToDi DateTrunc Datetime DatetimeAdd
    DatetimeDiff DatetimeSub DatetimeTrunc Day DayOfMonth DayOfWeek DayOfWeekIso DayOfYear Dayname Decode DecodeCase
    DecompressBinary DecompressString Degrees DenseRank DiToDate DotProduct Elt Encode EndsWith EqualNull
    EuclideanDistance Exists Exp Explode ExplodingGenerateSeries Extract Factorial FarmFingerprint First FirstValue
    Flatten Float64 Floor Format FromBase FromBase32 FromBase64 FromISO8601Date FromISO8601Timestamp
    FromISO8601TimestampNanos FromJson GenerateDateArray GenerateSeries GenerateTimestampArray GetExtract Getbit
    Greatest GroupConcat Grouping GroupingId HashAgg Hex HexDecodeString Hll Host Hour If Initcap Inline Int64 IsArray
    IsAscii IsInf IsNan IsNullValue JSONArray JSONArrayAgg JSONArrayAppend JSONArrayContains JSONArrayInsert
    JSONBContains JSONBContainsAllTopKeys JSONBContainsAnyTopKeys JSONBContainsTopKey JSONBDeleteAtPath JSONBExists
    JSONBExtract JSONBExtractScalar JSONBObjectAgg JSONBPathExists JSONBool JSONCast JSONExists JSONExtract
    JSONExtractArray JSONExtractScalar JSONFormat JSONKeys JSONKeysAtDepth JSONObject JSONObjectAgg JSONRemove JSONSet
    JSONStripNulls JSONTable JSONType JSONValueArray JarowinklerSimilarity JustifyDays JustifyHours JustifyInterval
    Kurtosis Lag Last LastDay LastValue LaxBool LaxFloat64 LaxInt64 LaxString Lead Least Left Length Levenshtein List Ln
    Log LogicalAnd LogicalOr Lower LowerHex MD5 MD5Digest MD5NumberLower64 MD5NumberUpper64 MakeInterval
    ManhattanDistance Map MapCat MapContainsKey MapDelete MapFromEntries MapInsert MapKeys MapPick MapSize Max Median
    Min Minhash MinhashCombine Minute Mode Month Monthname MonthsBetween Nanvl Negative NetFunc NextDay Normalize
    NthValue Ntile Nullif NumberToStr Nvl2 ObjectAgg ObjectInsert OpenJSON Or Overlay Pad ParseBignumeric ParseDatetime
    ParseIp ParseJSON ParseNumeric ParseTime ParseUrl PercentRank PercentileCont PercentileDisc Pi Posexplode
    PosexplodeOuter Pow PreviousDay Quantile Quarter Radians RangeBucket Rank Reduce RegDomain RegexpCount RegexpExtract
    RegexpExtractAll RegexpFullMatch RegexpILike RegexpInstr RegexpLike RegexpReplace RegexpSplit RegexpSubstr RegrAvgx
    RegrAvgy RegrCount RegrIntercept RegrR2 RegrSlope RegrSxx RegrSxy RegrSyy RegrValx RegrValy Repeat Replace Reverse
    Right Rint Round RowNumber RtrimmedLength SHA SHA1Digest SHA2 SHA2Digest SafeAdd SafeConvertBytesToString SafeDivide
    SafeFunc SafeMultiply SafeNegate SafeSubtract Search SearchIp Sec Sech Second Sign Sin Sinh Skewness SortArray
    Soundex SoundexP123 Space Split SplitPart SplitToTable Sqrt StDistance StPoint Stack StandardHash StarMap StartsWith
    Stddev StddevPop StddevSamp StrPosition StrToDate StrToMap StrToTime StrToUnix String StringToArray StripNullValue
    Strtok StrtokToArray Struct StructExtract Stuff Substring SubstringIndex Sum Tan Tanh Time TimeAdd TimeDiff
    TimeFromParts TimeSlice TimeStrToDate TimeStrToTime TimeStrToUnix TimeSub TimeToStr TimeToTimeStr TimeToUnix
    TimeTrunc Timestamp TimestampAdd TimestampDiff TimestampFromParts TimestampLtzFromParts TimestampSub TimestampTrunc
    TimestampTzFromParts ToArray ToBase32 ToBase64 ToBinary ToBoolean ToChar ToCodePoints ToDays ToDecfloat ToDouble
    ToMap ToNumber ToVariant Transform Translate Trim Trunc Try TryBase64DecodeBinary TryBase64DecodeString TryCast
    TryHexDecodeBinary TryHexDecodeString TryToDecfloat TsOrDiToDi TsOrDsAdd TsOrDsDiff TsOrDsToDate TsOrDsToDateStr
    TsOrDsToDatetime TsOrDsToTime TsOrDsToTimestamp Typeof Unhex Unicode UnixDate UnixMicros UnixMillis UnixSeconds
    UnixToStr UnixToTime UnixToTimeStr Unnest Upper VarMap Variance VariancePop Week WeekOfYear WeekStart WeightString
    WidthBucket Xor Year YearOfWeek YearOfWeekIso
""")

PURE_KINDS = _QUERY_SYNTAX | _STATEMENT_SYNTAX | _FUNCTIONS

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
